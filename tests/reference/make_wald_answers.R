# Writes wald_answers.json: tests on robust covariances. Run in this directory, after
# make_family_answers.R. Needs car, lmtest, sandwich and jsonlite.
suppressMessages({library(lmtest); library(sandwich)})
invisible(Sys.setlocale("LC_COLLATE", "C"))

# Returns each test's degrees of freedom and chi-square statistic, and the p-value on the
# distribution of the coefficients' own tests: t with clusters - 1 or residual df, or normal.
make_case <- function(data, response, terms, se = "classical", cluster = NULL, family = NULL,
                      weights = NULL) {
  rows <- read.csv(sprintf("data/%s.csv", data), stringsAsFactors = TRUE)
  fit_terms <- function(count) {
    arguments <- list(reformulate(c("1", terms[seq_len(count)]), response), data = rows)
    if (!is.null(weights)) arguments$weights <- rows[[weights]]
    if (is.null(family)) return(do.call(lm, arguments))
    arguments$family <- if (family == "gamma") Gamma("log") else family
    do.call(glm, c(arguments, list(control = glm.control(epsilon = 1e-15, maxit = 200))))
  }
  get_covariance <- function(fit) {
    if (is.null(cluster)) vcovHC(fit, toupper(se)) else vcovCL(fit, rows[[cluster]])
  }
  format_test <- function(df, chi_square, fit) {
    denominator <- df.residual(fit)
    if (isTRUE(family %in% c("poisson", "binomial"))) denominator <- Inf
    if (!is.null(cluster)) denominator <- length(unique(rows[[cluster]])) - 1
    c(df, chi_square, pf(chi_square / df, df, denominator, lower.tail = FALSE))
  }
  compare_fits <- function(small, large) {
    test <- waldtest(small, large, vcov = get_covariance, test = "Chisq")
    format_test(test$Df[2], test$Chisq[2], large)
  }
  fits <- lapply(0:length(terms), fit_terms)
  full <- fits[[length(fits)]]
  # The default method is car's Wald test, for an lm and a glm alike.
  by_term <- car:::Anova.default(full, vcov. = get_covariance(full), test.statistic = "Chisq")
  list(
    data = data, response = response, terms = I(terms), se = se, cluster = cluster,
    family = family, weights = weights, overall = compare_fits(fits[[1]], full),
    type1 = Map(compare_fits, head(fits, -1), fits[-1]),
    type2 = Map(format_test, by_term$Df, by_term$Chisq, list(full)))
}

chick_terms <- c("Time", "factor(Diet)", "Time:factor(Diet)")
cases <- list(
  hc3 = make_case("warpbreaks", "breaks", c("wool", "tension", "wool:tension"), "hc3"),
  hc0_weights = make_case("mtcars", "mpg", c("hp", "factor(cyl)", "qsec"), "hc0", weights = "wt"),
  cluster = make_case("chicks", "weight", chick_terms, cluster = "Chick"),
  cluster_weights = make_case("epil", "y", c("base", "trt"), cluster = "subject", weights = "age"),
  empty_cell = make_case(
    "quine", "Days", c("Eth", "Age", "Lrn", "Age:Lrn"), "hc0"),
  poisson_hc0 = make_case("quine", "Days", c("Eth", "Age", "Eth:Age"), "hc0", family = "poisson"),
  poisson_cluster = make_case(
    "epil", "y", c("log(base)", "trt", "factor(period)"), cluster = "subject", family = "poisson"),
  binomial_hc3 = make_case("birthwt", "low", c("lwt", "factor(race)"), "hc3", family = "binomial"),
  gamma_hc0 = make_case("trees", "Volume", c("Girth", "Height"), "hc0", family = "gamma"))
jsonlite::write_json(cases, "wald_answers.json", auto_unbox = TRUE, digits = NA, null = "null")
