# Writes data/*.csv and answers.json. Run in this folder: Rscript make_answers.R
# Needs MASS, rpart, glmnet, caret, car, sandwich, lmtest and jsonlite.
suppressMessages({library(glmnet); library(rpart); library(sandwich); library(lmtest)})
invisible(Sys.setlocale("LC_COLLATE", "C"))

public <- list(
  warpbreaks = warpbreaks, npk = transform(npk, block = paste0("b", block)), airquality = airquality,
  longley = longley, mtcars = mtcars, iris = iris, quine = MASS::quine, swiss = swiss,
  insurance = MASS::Insurance, chicks = as.data.frame(ChickWeight),
  cars93 = MASS::Cars93[c("Price", "Type", "AirBags", "DriveTrain", "Origin", "Horsepower", "Weight")])
public$insurance$District <- paste0("d", public$insurance$District)
public$chicks$Diet <- paste0("diet", public$chicks$Diet)
for (name in names(public)) write.csv(public[[name]], sprintf("data/%s.csv", name), row.names = FALSE)

# Reading the files back gives R the very columns that the tests see.
rows <- function(name, part) {
  if (name %in% names(public)) return(read.csv(sprintf("data/%s.csv", name), stringsAsFactors = TRUE))
  frame <- read.csv(sprintf("../../examples/data/%s_%s.csv", name, part))
  if (name == "boston") frame$chas <- factor(frame$chas)
  frame
}
vec <- function(x) I(unname(as.vector(x)))
fit_with <- function(method, formula, train, weights, ...) {
  extra <- if (is.null(weights)) list() else list(weights = as.name(weights))
  do.call(method, c(list(as.formula(formula), data = quote(train)), extra, list(...)))
}
predicted <- function(fit, data, ...) suppressWarnings(predict(fit, rows(data, "test"), ...))

ols <- function(data, formula, weights = NULL) {
  fit <- fit_with(lm, formula, rows(data, "train"), weights)
  s <- summary(fit)
  list(data = data, formula = formula, weights = weights, n = nobs(fit), rank = fit$rank,
       names = I(names(coef(fit))), table = unname(coef(s)), aliased = vec(is.na(coef(fit))),
       r2 = s$r.squared, adj_r2 = s$adj.r.squared, sigma = s$sigma, f = unname(s$fstatistic[1]),
       aic = AIC(fit), bic = BIC(fit), step_aic = extractAIC(fit)[2],
       shapiro_w = unname(shapiro.test(weighted.residuals(fit))$statistic),
       max_cooks = max(cooks.distance(fit), na.rm = TRUE), prediction = vec(predicted(fit, data)))
}

stepwise <- function(data, formula, direction = "both", lower = NULL, upper = NULL,
                     criterion = "aic", weights = NULL, steps = 1000) {
  train <- na.omit(rows(data, "train"))
  spelt <- function(f) formula(terms(as.formula(f), data = train, simplify = TRUE))
  start <- fit_with(lm, formula, train, weights)
  scope <- list(lower = spelt(c(lower, "~ 1")[1]), upper = spelt(c(upper, formula)[1]))
  penalty <- if (criterion == "aic") 2 else log(nobs(start))
  end <- step(start, scope, direction = direction, k = penalty, steps = steps, trace = 0)
  list(data = data, formula = formula, direction = direction, lower = lower, upper = upper,
       criterion = criterion, weights = weights, max_steps = steps, moves = vec(end$anova$Step),
       aic = vec(end$anova$AIC), rss = vec(end$anova[["Resid. Dev"]]),
       terms = I(labels(terms(end))), names = I(names(coef(end))), estimate = vec(coef(end)),
       prediction = vec(predicted(end, data)))
}

net <- function(data, formula, alpha, weights = NULL, rows_used = Inf) {
  train <- head(rows(data, "train"), rows_used)
  parts <- function(frame) {
    model <- model.frame(as.formula(formula), frame)
    x <- model.matrix(attr(model, "terms"), model)
    list(x = x[, colnames(x) != "(Intercept)"], y = model.response(model), offset = model.offset(model),
         intercept = "(Intercept)" %in% colnames(x))
  }
  own <- parts(train); new <- parts(rows(data, "test"))
  common <- list(own$x, own$y, alpha = alpha, offset = own$offset, intercept = own$intercept,
                 weights = if (is.null(weights)) rep(1, nrow(train)) else train[[weights]])
  grid <- do.call(glmnet, common)$lambda
  folds <- rep_len(1:10, nrow(train))
  # glmnet's default threshold leaves about three digits, so converge it fully.
  cv <- do.call(cv.glmnet, c(common, list(lambda = grid, foldid = folds, thresh = 1e-18, maxit = 1e8)))
  list(data = data, formula = formula, l1_ratio = alpha, weights = weights, rows = nrow(train),
       folds = I(folds), lambda = I(cv$lambda), cv_mse = vec(cv$cvm), cv_se = vec(cv$cvsd),
       lambda_min = cv$lambda.min, lambda_1se = cv$lambda.1se,
       prediction = vec(predict(cv, new$x, s = "lambda.min", newoffset = new$offset)))
}

tree <- function(data, formula, cp = 0.01, weights = NULL) {
  train <- rows(data, "train")
  folds <- rep_len(1:10, nrow(train))
  fit <- fit_with(rpart, formula, train, weights, cp = cp, xval = folds)
  list(data = data, formula = formula, cp = cp, weights = weights, folds = I(folds),
       leaves = sum(fit$frame$var == "<leaf>"), pruning = unname(fit$cptable),
       prediction = vec(predicted(fit, data)))
}

diagnostics <- function(data, formula, smaller, cluster, weights = NULL) {
  train <- rows(data, "train")
  fit <- fit_with(lm, formula, train, weights)
  inflation <- suppressMessages(car::vif(fit))
  nested <- anova(fit_with(lm, smaller, train, weights), fit)
  # lmtest refits without the weights and the offset, so it is asked only where there are none.
  plain <- is.null(weights) && is.null(fit$offset)
  r <- weighted.residuals(fit)
  list(data = data, formula = formula, smaller = smaller, cluster = cluster, weights = weights,
       rows = unname(cbind(fitted(fit), resid(fit), rstandard(fit), hatvalues(fit),
                           influence(fit)$sigma, cooks.distance(fit))),
       conf = unname(confint(fit)), shapiro = vec(unlist(shapiro.test(r)[c("statistic", "p.value")])),
       bp = if (plain) vec(unlist(bptest(fit)[c("statistic", "p.value")])),
       dw = if (plain) unname(dwtest(fit)$statistic) else sum(diff(r)^2) / sum(r^2),
       gvif = vec(if (is.matrix(inflation)) inflation[, 1] else inflation),
       anova = c(nested$F[2], nested[["Pr(>F)"]][2]),
       hc3 = vec(sqrt(diag(vcovHC(fit, "HC3")))),
       clustered = vec(sqrt(diag(vcovCL(fit, train[[cluster]], type = "HC1")))),
       confidence = unname(head(predicted(fit, data, interval = "confidence"), 20)),
       prediction = unname(head(predicted(fit, data, interval = "prediction", level = 0.9, weights = 1), 20)))
}

screening <- function(data, cutoff) {
  x <- Filter(is.numeric, na.omit(rows(data, "train")))
  list(data = data, cutoff = cutoff, correlated = I(caret::findCorrelation(cor(x), cutoff, names = TRUE)),
       combos = I(names(x)[caret::findLinearCombos(x)$remove]))
}

trimmed <- "Price ~ . - coupe - wagon"
full_rank <- paste(trimmed, "- Saturn")
claims <- "Claims ~ District + Group + Age + offset(Holders / 8)"
answers <- list(
  ols = list(
    ols("boston", "medv ~ ."), ols("boston", "medv ~ .^2"), ols("cars", trimmed), ols("cars", full_rank),
    ols("warpbreaks", "breaks ~ wool * tension"), ols("warpbreaks", "breaks ~ wool:tension"),
    ols("warpbreaks", "breaks ~ wool * tension - 1"), ols("warpbreaks", "sqrt(breaks) ~ wool / tension"),
    ols("warpbreaks", "breaks ~ relevel(tension, ref = 'M') + wool %in% tension"),
    ols("npk", "yield ~ block + factor(N) * factor(P) * factor(K)"), ols("npk", "yield ~ (N + P + K)^3"),
    ols("quine", "log1p(Days) ~ Eth * Sex * Age * Lrn"), ols("quine", "Days ~ 0 + Age:Lrn + Eth"),
    ols("quine", "Days ~ Eth:Sex + Sex:Age + Eth:Sex:Lrn"),
    ols("airquality", "Ozone ~ ."), ols("airquality", "log(Ozone) ~ poly(Temp, 3) + scale(Wind) * Solar.R"),
    ols("longley", "Employed ~ ."), ols("longley", "Employed ~ Year + I(Year^2) + I(Year^3) + GNP"),
    ols("mtcars", "mpg ~ factor(cyl) * factor(gear) + wt"), ols("mtcars", "mpg ~ wt + hp - 1"),
    ols("mtcars", "log10(mpg) ~ I(hp^2) + log2(disp) + exp(-wt) + I(hp/wt > 45) + poly(qsec, 2, raw = TRUE)"),
    ols("mtcars", "mpg ~ hp * factor(am)", "wt"), ols("mtcars", "mpg ~ 1"),
    ols("iris", "log(Sepal.Length) ~ Species * (sqrt(Petal.Width) + Sepal.Width)"),
    ols("iris", "Sepal.Length ~ Species:poly(Petal.Length, 2) - 1"),
    ols("cars93", "Price ~ Type * AirBags + Origin:Weight"), ols("insurance", claims, "Holders")),
  step = list(
    stepwise("boston", "medv ~ .^2"),
    stepwise("boston", "medv ~ 1", "forward", upper = "medv ~ .^2", criterion = "bic"),
    stepwise("cars", full_rank, "backward"), stepwise("cars", full_rank), stepwise("cars", "Price ~ ."),
    stepwise("quine", "log1p(Days) ~ Eth * Sex * Age * Lrn"),
    stepwise("quine", "Days ~ Sex", upper = "Days ~ .^3", lower = "~ Sex"),
    stepwise("quine", "Days ~ Eth * Age * Lrn - 1", criterion = "bic"),
    stepwise("npk", "yield ~ block + N * P * K", "backward"), stepwise("airquality", "Ozone ~ .^2"),
    stepwise("longley", "Employed ~ ."), stepwise("swiss", "Fertility ~ .^2", steps = 4),
    stepwise("mtcars", "mpg ~ wt", upper = "mpg ~ (wt + hp + factor(cyl) + factor(gear) + qsec)^2"),
    stepwise("mtcars", "mpg ~ disp + hp + drat + qsec + factor(cyl)", weights = "wt"),
    stepwise("cars93", "Price ~ Type:Weight + AirBags + Origin + DriveTrain:Origin + Horsepower"),
    stepwise("cars93", "log(Price) ~ (Type + AirBags + Origin + Horsepower)^2"),
    stepwise("iris", "Sepal.Length ~ Species * (Petal.Width + Sepal.Width) - 1"), stepwise("insurance", claims)),
  net = list(
    net("boston", "medv ~ .", 0.5), net("cars", full_rank, 0), net("cars", full_rank, 1),
    net("cars", "Price ~ .", 1), net("cars93", "Price ~ Type + AirBags + Horsepower", 0.3, "Weight"),
    net("insurance", claims, 1), net("swiss", "Fertility ~ . - 1", 1),
    net("mtcars", "mpg ~ .^2", 0.5), net("mtcars", "mpg ~ .^2", 0), net("mtcars", "mpg ~ .^2", 1)),
  tree = list(
    tree("boston", "medv ~ ."), tree("cars", "Price ~ ."), tree("boston", "medv ~ .", 0.002),
    tree("quine", "Days ~ ."), tree("cars93", "Price ~ ."), tree("iris", "Sepal.Length ~ ."),
    tree("warpbreaks", "breaks ~ ."), tree("chicks", "weight ~ Time + Diet", 0.001),
    tree("cars93", "Price ~ Type + AirBags + Horsepower", weights = "Weight")),
  diagnostics = list(
    diagnostics("cars93", "Price ~ Type + AirBags + Horsepower + Weight", "Price ~ Horsepower", "DriveTrain"),
    diagnostics("mtcars", "mpg ~ hp + qsec + factor(cyl)", "mpg ~ hp", "carb", "wt"),
    diagnostics("insurance", "Claims ~ Group + Age + offset(Holders / 8)", "Claims ~ offset(Holders / 8)", "District")),
  screening = list(
    screening("cars", 0.75), screening("cars", 0.4), screening("boston", 0.7), screening("boston", 0.5),
    screening("mtcars", 0.75), screening("longley", 0.9), screening("swiss", 0.5)))
jsonlite::write_json(answers, "answers.json", digits = NA, auto_unbox = TRUE, na = "null", null = "null")
