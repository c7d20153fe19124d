# Writes family_answers.json, and the data sets that only it uses. Run in this folder, after
# make_answers.R. Needs MASS, mgcv, glmnet, car, sandwich, statmod and jsonlite.
suppressMessages({library(glmnet); library(mgcv); library(splines); library(sandwich)})
invisible(Sys.setlocale("LC_COLLATE", "C"))

public <- list(
  birthwt = MASS::birthwt, epil = MASS::epil[c("y", "trt", "base", "age", "subject", "period")],
  mcycle = MASS::mcycle, menarche = transform(MASS::menarche, share = Menarche / Total),
  ships = subset(MASS::ships, service > 0), trees = trees,
  nottem = data.frame(year = floor(c(time(nottem))), month = c(cycle(nottem)), temp = c(nottem)))
for (name in names(public)) write.csv(public[[name]], sprintf("data/%s.csv", name), row.names = FALSE)

rows <- function(name) {
  if (name == "boston") return(transform(read.csv("../../examples/data/boston_train.csv"), chas = factor(chas)))
  read.csv(sprintf("data/%s.csv", name), stringsAsFactors = TRUE)
}
vec <- function(x) I(unname(as.vector(x)))
tight <- glm.control(epsilon = 1e-15, maxit = 200)  # R's default stops at about five digits
family_of <- function(name, link = NULL, shape = NULL) {
  given <- if (is.null(link)) list() else list(link = link)
  switch(name, gamma = do.call(Gamma, given), tweedie = statmod::tweedie(shape, link.power = 0),
         negative_binomial = do.call(MASS::negative.binomial, c(shape, given)), do.call(name, given))
}
fit_glm <- function(formula, train, family, link = NULL, weights = NULL, shape = NULL) {
  common <- list(as.formula(formula), data = train, control = tight)
  if (!is.null(weights)) common$weights <- as.name(weights)
  common$link <- if (family == "negative_binomial" && !is.null(link)) as.name(link)
  suppressWarnings(
    if (family == "negative_binomial") do.call(MASS::glm.nb, common)
    else do.call(glm, c(common, list(family = family_of(family, link, shape)))))
}

formula_case <- function(data, formula, stretched = NULL) {
  train <- rows(data)
  fit <- lm(as.formula(formula), train)
  new <- train[seq(1, nrow(train), length.out = 25), ]
  for (name in stretched) new[[name]] <- 2.5 * new[[name]] - 1.5 * mean(train[[name]], na.rm = TRUE)
  list(data = data, formula = formula, n = nobs(fit), names = I(names(coef(fit))), estimate = vec(coef(fit)),
       new = new, prediction = vec(suppressWarnings(predict(fit, new))))
}

glm_case <- function(data, formula, family, link = NULL, weights = NULL, shape = NULL, cluster = NULL) {
  train <- rows(data)
  fit <- fit_glm(formula, train, family, link, weights, shape)
  s <- summary(fit)
  whole <- fit$rank == length(coef(fit))
  sound <- data != "longley"  # where sandwich's products of matrices keep four digits
  fixed <- family %in% c("poisson", "binomial", "negative_binomial")
  plain <- if (family == "negative_binomial") suppressWarnings(anova(fit)) else anova(fit, test = if (fixed) "Chisq" else "F")
  dropped <- if (family != "negative_binomial") car::Anova(fit, test.statistic = if (fixed) "LR" else "F")
  link_scale <- suppressWarnings(predict(fit, head(train, 10), se.fit = TRUE))
  list(data = data, formula = formula, family = family, link = link, weights = weights, power = shape,
       cluster = cluster, names = I(names(coef(fit))), table = unname(coef(s)), aliased = vec(is.na(coef(fit))),
       deviance = deviance(fit), null_deviance = fit$null.deviance, dispersion = s$dispersion,
       aic = AIC(fit), bic = BIC(fit), theta = fit$theta, df_residual = fit$df.residual,
       prediction = vec(suppressWarnings(predict(fit, train, type = "response"))),
       link_scale = cbind(unname(link_scale$fit), unname(link_scale$se.fit)),
       rows = unname(head(cbind(resid(fit), rstandard(fit), hatvalues(fit), cooks.distance(fit)), 15)),
       hc0 = if (sound) vec(sqrt(diag(sandwich(fit)))),
       hc3 = if (sound && max(hatvalues(fit)) < 0.999) vec(sqrt(diag(vcovHC(fit)))),
       clustered = if (!is.null(cluster)) vec(sqrt(diag(vcovCL(fit, train[[cluster]])))),
       profile = if (whole && fit$rank < 7) unname(suppressWarnings(suppressMessages(confint(fit)))),
       type1 = unname(cbind(plain$Df, plain$Deviance, plain[[ncol(plain)]])[-1, , drop = FALSE]),
       type2 = if (!is.null(dropped)) vec(dropped[[ncol(dropped)]][seq_along(labels(terms(fit)))]))
}

anova_case <- function(data, formula) {
  fit <- lm(as.formula(formula), rows(data))
  columns <- c("Df", "Sum Sq", "F value", "Pr(>F)")
  list(data = data, formula = formula, type1 = unname(as.matrix(anova(fit)[columns])),
       type2 = unname(as.matrix(suppressMessages(car::Anova(fit))[columns])))
}

step_case <- function(data, formula, family, link = NULL, direction = "both", upper = NULL, criterion = "aic", weights = NULL) {
  train <- na.omit(rows(data))
  spelt <- function(f) formula(terms(as.formula(f), data = train, simplify = TRUE))
  start <- fit_glm(spelt(formula), train, family, link, weights)
  scope <- list(lower = ~1, upper = spelt(c(upper, formula)[1]))
  end <- suppressWarnings(step(start, scope, direction = direction, k = if (criterion == "aic") 2 else log(nobs(start)), trace = 0))
  list(data = data, formula = formula, family = family, link = link, direction = direction, upper = upper,
       criterion = criterion, weights = weights, moves = vec(end$anova$Step), aic = vec(end$anova$AIC),
       names = I(names(coef(end))), estimate = vec(coef(end)))
}

net_case <- function(data, formula, family, alpha, weights = NULL, ...) {
  train <- rows(data)
  model <- model.frame(as.formula(formula), train)
  x <- model.matrix(attr(model, "terms"), model)[, -1]
  y <- model.response(model)
  common <- list(x, if (family == "binomial") cbind(1 - y, y) else y, alpha = alpha, offset = model.offset(model),
                 family = if (family == "gamma") Gamma("log") else family,
                 weights = if (is.null(weights)) rep(1, nrow(train)) else train[[weights]], ...)
  grid <- do.call(glmnet, common)$lambda
  folds <- rep_len(1:5, nrow(train))
  glmnet.control(epsnr = 1e-13, mxitnr = 200)
  cv <- do.call(cv.glmnet, c(common, list(lambda = grid, foldid = folds, thresh = 1e-16, maxit = 1e8)))
  glmnet.control(factory = TRUE)
  shown <- unique(round(seq(2, length(grid), length.out = 6)))
  list(data = data, formula = formula, family = family, l1_ratio = alpha, weights = weights, limits = lapply(list(...), as.character),
       folds = I(folds), lambda = I(cv$lambda), cv = vec(cv$cvm), lambda_min = cv$lambda.min,
       shown = I(shown - 1), path = unname(t(as.matrix(coef(cv$glmnet.fit))[, shown])))
}

gam_case <- function(data, formula, family = "gaussian", link = NULL, weights = NULL, shape = NULL, mgcv = NULL, knots = NULL) {
  train <- rows(data)
  for (name in intersect(c("subject", "Chick"), names(train))) train[[name]] <- factor(train[[name]])
  own <- switch(family, negative_binomial = nb(), tweedie = Tweedie(shape, power(0)), family_of(family, link))
  given <- if (is.null(weights)) list() else list(weights = as.name(weights))
  fit <- suppressWarnings(do.call(gam, c(list(as.formula(c(mgcv, formula)[1]), own, train, method = "REML", knots = knots), given)))
  s <- summary(fit)
  list(data = data, formula = formula, family = family, link = link, weights = weights, power = shape,
       prediction = vec(signif(predict(fit, train, type = "response"), 7)), edf = vec(s$edf), plain = unname(s$p.table[, 1:2, drop = FALSE]),
       errors = vec(head(predict(fit, train, se.fit = TRUE)$se.fit, 20)), theta = if (family == "negative_binomial") fit$family$getTheta(TRUE))
}

claims <- "Claims ~ District + Group + Age + offset(log(Holders))"
damage <- "incidents ~ type + factor(year) + factor(period) + offset(log(service))"
low <- "low ~ age + lwt + factor(race) + smoke + ptl + ht + ui + ftv"
answers <- list(
  formulas = list(
    formula_case("boston", "medv ~ ns(lstat, df = 5) + bs(rm, df = 6) + splines::ns(dis, 2)", c("lstat", "rm", "dis")),
    formula_case("boston", "medv ~ ns(zn, 4) + bs(crim, degree = 2) + ns(nox, 1)", c("crim", "nox")),
    formula_case("mcycle", "accel ~ bs(times, knots = c(15, 20, 30, 40), degree = 2)", "times"),
    formula_case("mcycle", "accel ~ bs(times, knots = seq(10, 50, by = 10), degree = 1)", "times"),
    formula_case("mcycle", "accel ~ 0 + ns(times, df = 7, intercept = T, Boundary.knots = c(5, 50))", "times"),
    formula_case("airquality", "Ozone ~ ns(Solar.R, 3) * factor(Month) + ns(log(Wind), knots = 2)", "Solar.R"),
    formula_case("trees", "Volume ~ poly(Girth, Height, degree = 2)", c("Girth", "Height")),
    formula_case("swiss", "Fertility ~ stats::poly(Agriculture, Education, Catholic, degree = 2, raw = TRUE)", "Education"),
    formula_case("iris", "Sepal.Length ~ cut(Petal.Length, c(-Inf, 2, 4.5, Inf)) + cut(Sepal.Width, 2:4, right = F, include.lowest = T)"),
    formula_case("mtcars", "mpg ~ cut(hp, c(0, 100, 200, 400), labels = c('low', 'mid', 'high')) + ifelse(am == 1, wt, -wt) + I(carb %in% c(1, 2))"),
    formula_case("airquality", "Temp ~ ifelse(is.na(Ozone), 0, Ozone) + is.na(Ozone) + I(!is.na(Solar.R) & Solar.R > 200) + sin(2 * pi * Day/31)"),
    formula_case("quine", "Days ~ interaction(Eth, Age) + I(Lrn %in% 'SL') + ifelse(Sex == 'F', 'girl', 'boy')"),
    formula_case("warpbreaks", "breaks ~ factor(tension, levels = c('M', 'L')) * as.numeric(wool)"),
    formula_case("chicks", "weight ~ factor(Time %% 2, levels = 1:0, labels = c('odd', 'even')) + Time * as.numeric(factor(Diet))")),
  frozen = list(
    formula_case("mtcars", "mpg ~ cut(wt, 3) + I((hp - mean(hp))/sd(hp)) + I(qsec > median(qsec, na.rm = TRUE))")),
  anova = list(
    anova_case("quine", "log1p(Days) ~ Eth * Sex * Age * Lrn"), anova_case("mtcars", "mpg ~ wt * factor(cyl) + poly(hp, 2)")),
  glm = list(
    glm_case("insurance", claims, "poisson", cluster = "District"), glm_case("ships", damage, "quasipoisson"),
    glm_case("warpbreaks", "breaks ~ wool * tension", "poisson", "sqrt"), glm_case("warpbreaks", "breaks ~ tension + wool", "poisson", "identity"),
    glm_case("quine", "Days ~ Eth + Age * Lrn", "negative_binomial"), glm_case("quine", "Days ~ Eth * Sex", "negative_binomial", "sqrt"),
    glm_case("epil", "y ~ log(base) * trt + ns(age, 2)", "negative_binomial", cluster = "subject"),
    glm_case("trees", "Volume ~ log(Girth) + log(Height)", "gamma", "log"), glm_case("trees", "Volume ~ Girth + Height", "gamma"),
    glm_case("cars93", "Price ~ Type + Horsepower + Origin", "gamma", "identity", "Weight", cluster = "DriveTrain"),
    glm_case("quine", "Days ~ Eth + Sex + Age", "tweedie", shape = 1.4), glm_case("insurance", claims, "tweedie", shape = 1.7, weights = "Holders"),
    glm_case("birthwt", low, "binomial", cluster = "age"), glm_case("birthwt", "I(bwt < 2500) ~ lwt + smoke", "binomial", "probit"),
    glm_case("menarche", "share ~ Age", "binomial", weights = "Total"), glm_case("menarche", "share ~ poly(Age, 2)", "binomial", "cloglog", "Total"),
    glm_case("birthwt", "low ~ smoke", "binomial", "log"), glm_case("mtcars", "mpg ~ wt + hp", "gaussian", "log"),
    glm_case("longley", "Employed ~ GNP + Unemployed + Year + I(Year^2)", "gaussian", weights = "Population"),
    glm_case("mtcars", "carb ~ 0 + wt + qsec + offset(log(gear))", "poisson")),
  step = list(
    step_case("birthwt", low, "binomial"), step_case("birthwt", "low ~ 1", "binomial", upper = "low ~ (age + lwt + smoke + ht + ui + ptl)^2"),
    step_case("quine", "Days ~ Eth * Sex * Age * Lrn", "negative_binomial"), step_case("quine", "Days ~ .^3", "poisson", criterion = "bic"),
    step_case("insurance", "Claims ~ (District + Group + Age)^2 + offset(log(Holders))", "poisson", direction = "backward"),
    step_case("boston", "medv ~ .", "gamma", "log"), step_case("mtcars", "mpg ~ .", "gamma"), step_case("swiss", "Fertility ~ .", "gaussian", "log"),
    step_case("warpbreaks", "breaks ~ wool * tension - 1", "poisson", criterion = "bic"),
    step_case("epil", "y ~ 1", "poisson", direction = "forward", upper = "y ~ (trt + log(base) + age + factor(period))^2")),
  net = list(
    net_case("insurance", claims, "poisson", 1), net_case("quine", "Days ~ .^2", "poisson", 0.5), net_case("epil", "y ~ . - subject", "poisson", 0),
    net_case("birthwt", low, "binomial", 1), net_case("birthwt", low, "binomial", 0), net_case("menarche", "share ~ poly(Age, 4)", "binomial", 0.7, "Total"),
    net_case("mtcars", "carb ~ .^2", "poisson", 0.5), net_case("mtcars", "carb ~ .^2", "poisson", 0), net_case("cars93", "Price ~ .", "gamma", 1),
    net_case("swiss", "Fertility ~ .", "gaussian", 1, penalty.factor = c(0, 1, 2, 1, 0.5)),
    net_case("swiss", "Fertility ~ .", "gaussian", 0.4, lower.limits = c(-0.1, -Inf, -0.5, 0, 0), upper.limits = 0.8),
    net_case("swiss", "Fertility ~ .", "gaussian", 0, lower.limits = 0, penalty.factor = c(1, 1, 1, 3, Inf)),
    net_case("birthwt", low, "binomial", 0.8, penalty.factor = c(0, 1, 1, 1, 0, 2, 1, 1, 1), upper.limits = 0.7),
    net_case("insurance", claims, "poisson", 0, lower.limits = -0.1)),
  gam = list(
    gam_case("mcycle", "accel ~ s(times, bs = 'cr', k = 20)"),
    gam_case("boston", "medv ~ s(lstat, bs = 'cr') + s(rm, bs = 'cr') + s(crim, bs = 'cr') + s(dis, bs = 'cr', k = 6) + chas + ptratio"),
    gam_case("boston", "medv ~ te(lstat, rm) + s(nox, bs = 'cr')", "gamma", "log"),
    gam_case("airquality", "Ozone ~ s(Temp, bs = 'cr') + te(Wind, Solar.R, k = c(4, 5))", "quasipoisson"),
    gam_case("nottem", "temp ~ s(month, bs = 'cc') + s(year, bs = 'cr')"),
    gam_case("nottem", "temp ~ te(month, year, bs = c('cc', 'cr'), k = c(8, 4), knots = c(0.5, 12.5))",
             mgcv = "temp ~ te(month, year, bs = c('cc', 'cr'), k = c(8, 4))", knots = list(month = c(0.5, 12.5))),
    gam_case("chicks", "weight ~ Diet + s(Time, by = Diet, bs = 'cr', k = 6) + (1 | Chick)",
             mgcv = "weight ~ Diet + s(Time, by = Diet, bs = 'cr', k = 6) + s(Chick, bs = 're')"),
    gam_case("iris", "Sepal.Length ~ s(Sepal.Width, by = Species, bs = 'cr', k = 5) + s(Petal.Width, by = Petal.Length, bs = 'cr')"),
    gam_case("epil", "y ~ trt + s(base, bs = 'cr') + s(subject, bs = 're')", "poisson"),
    gam_case("epil", "y ~ trt + s(base, bs = 'cr') + s(age, bs = 'cr')", "negative_binomial"),
    gam_case("epil", "y ~ s(base, bs = 'cr') + s(age, bs = 'cr')", "tweedie", shape = 1.5),
    gam_case("quine", "Days ~ Sex + s(Age, bs = 're') + s(Eth, bs = 're')", "negative_binomial"),
    gam_case("birthwt", "low ~ s(age, bs = 'cr') + s(lwt, bs = 'cr') + smoke + factor(race)", "binomial"),
    gam_case("menarche", "share ~ s(Age, bs = 'cr')", "binomial", "probit", "Total"),
    gam_case("ships", "incidents ~ s(type, bs = 're') + s(year, bs = 'cr', k = 4) + offset(log(service))", "poisson"),
    gam_case("cars93", "Price ~ s(Horsepower, bs = 'cr') + s(Type, bs = 're')", weights = "Weight"),
    gam_case("trees", "Volume ~ s(Girth, bs = 'cr') + s(Height, bs = 'cr')", "gamma", "inverse")))
jsonlite::write_json(answers, "family_answers.json", digits = I(12), auto_unbox = TRUE, na = "null", null = "null")
