"""Effect sentences and tables, compared with the known effects in simulated data."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import load_dataset
from sklearn.linear_model import PoissonRegressor

import regtrack as rt
from regtrack.explanation.disclosure import mask_rare_values
from regtrack.explanation.effect_model import Effect
from regtrack.explanation.sentences import describe_no_effect
from regtrack.study.results import fit_models, plan_study
from regtrack.study.settings import Settings

NUMBER = r"(-?[\d,]+(?:\.\d+)?)"


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def fit_and_explain(frame, formula, model, **settings):
    if model == "deep tree":
        model = rt.Tree(cp=1e-5, min_samples_split=4)
    elif model == "forest":
        model = rt.Forest(n_estimators=30, max_features=2)
    models = [model] if isinstance(model, str) else {"model": model}
    results, candidates = plan_study(
        Settings(frame, formula, models=models, cv=3, test_size=0, n_jobs=1, **settings)
    )
    fit_models(results, candidates)
    assert not results.failed
    return results.explain(next(iter(models)))


def get_sentence(explanation, name):
    return next(driver.sentence for driver in explanation.drivers if driver.name == name)


def parse_number(text):
    return float(text.replace(",", ""))


def parse_change(sentence):
    """Return the start and end, as text, and the signed change of a "goes from" sentence."""
    pattern = rf"goes from (\S+) to (\S+), predicted .*? (rises|falls) by {NUMBER}"
    start, end, direction, size = re.search(pattern, sentence).groups()
    return start, end, parse_number(size) * (1 if direction == "rises" else -1)


def parse_slope(sentence):
    start, end, change = parse_change(sentence)
    return change / (parse_number(end) - parse_number(start))


def parse_daily_slope(sentence):
    start, end, change = parse_change(sentence)
    return change / (pd.Timestamp(end) - pd.Timestamp(start)).days


def parse_extremes(sentence):
    """Return the highest value, the lowest value and the difference between their predictions."""
    pattern = rf"highest where .*? is (.+?), and {NUMBER} lower where \S+ is (.+?)[.,](?: |$)"
    highest, size, lowest = re.search(pattern, sentence).groups()
    return highest, lowest, parse_number(size)


@pytest.mark.parametrize("model", ["ols", "forest"])
@pytest.mark.parametrize(
    ("zone", "hour"), [("Europe/Berlin", 0), ("Pacific/Auckland", 9), ("America/Los_Angeles", 20)]
)
def test_weekday_is_named_in_the_columns_time_zone(generator, model, zone, hour):
    dates = pd.date_range(f"2023-01-01 {hour}:00", periods=400, tz=zone)
    y = 50 * (dates.day_name() == "Saturday") - 20 * (dates.day_name() == "Monday")
    frame = pd.DataFrame({"date": dates, "y": y + generator.normal(size=400)})
    explanation = fit_and_explain(frame, "y", model)
    expected = ("a Saturday", "a Monday", pytest.approx(70, rel=0.03))
    assert parse_extremes(get_sentence(explanation, "date")) == expected
    assert list(explanation.components["date"]) == ["weekday"]


@pytest.mark.parametrize(
    ("zone", "model"),
    [("America/New_York", "ols"), ("Australia/Adelaide", "tree"), ("Asia/Kathmandu", "ols")],
)
def test_hour_is_named_in_local_time_across_daylight_saving(generator, zone, model):
    times = pd.date_range("2023-03-01", periods=1400, freq="h", tz=zone)
    y = 10 * (times.hour == 8) - 5 * (times.hour == 2) + generator.normal(size=1400) / 10
    explanation = fit_and_explain(pd.DataFrame({"time": times, "y": y}), "y", model)
    expected = ("at 08:00", "at 02:00", pytest.approx(15, rel=0.03))
    assert parse_extremes(get_sentence(explanation, "time")) == expected


@pytest.mark.parametrize("source", ["file", "dateutil"])
def test_weekday_is_local_where_the_zone_has_no_name(generator, source):
    zone = "dateutil/Europe/Berlin" if source == "dateutil" else "Europe/Berlin"
    dates = pd.date_range("2023-01-01", periods=400, tz=zone)
    y = 50 * (dates.day_name() == "Saturday") + generator.normal(size=400)
    frame = pd.DataFrame({"date": dates, "y": y})
    if source == "file":  # which has only the offsets +01:00 and +02:00
        frame.to_csv("sales.csv", index=False)
        frame = rt.read("sales.csv")
    assert (
        parse_extremes(get_sentence(fit_and_explain(frame, "y", "ols"), "date"))[0] == "a Saturday"
    )


def test_formula_time_zone_applies_to_a_utc_column(generator):
    times = pd.date_range("2023-01-01", periods=600, freq="h", tz="UTC")
    y = 10 * (times.tz_convert("Asia/Tokyo").hour == 8) + generator.normal(size=600) / 10
    formula = "y ~ factor(hour(time, tz = 'Asia/Tokyo'))"
    explanation = fit_and_explain(pd.DataFrame({"time": times, "y": y}), formula, "ols")
    assert parse_extremes(get_sentence(explanation, "time"))[0] == "at 08:00"


def test_curve_dates_are_local(generator):
    dates = pd.date_range("2023-03-20", periods=15, tz="Europe/Berlin").repeat(8)
    frame = pd.DataFrame({"date": dates, "y": dates.day_of_year + generator.normal(size=120) / 10})
    explanation = fit_and_explain(frame, "y ~ date", "ols")
    assert (
        explanation.effects["date"]["value"].tolist() == dates.unique().tz_localize(None).tolist()
    )
    assert parse_change(get_sentence(explanation, "date"))[:2] == ("2023-03-20", "2023-04-03")


@pytest.mark.parametrize("model", ["ols", "deep tree"])
@pytest.mark.parametrize(
    ("frequency", "years", "daily_slope"),
    [("D", 2, 0), ("D", 3, 0.03), ("W", 12, 0), ("MS", 30, -0.003), ("ME", 15, 0)],
)
def test_season_and_trend_are_both_reported(generator, model, frequency, years, daily_slope):
    dates = pd.date_range("1990-01-01", f"{1989 + years}-12-31", freq=frequency)
    season = 20 * (dates.month == 7) - 10 * (dates.month == 2)
    y = season + daily_slope * (dates - dates[0]).days + generator.normal(size=len(dates)) / 2
    sentence = get_sentence(
        fit_and_explain(pd.DataFrame({"date": dates, "y": y}), "y", model), "date"
    )
    tolerance = 0.03 if model == "ols" else 0.2
    assert parse_extremes(sentence) == ("in July", "in February", pytest.approx(30, rel=tolerance))
    if daily_slope:
        assert parse_daily_slope(sentence) == pytest.approx(daily_slope, rel=tolerance)
    else:
        assert "goes from" not in sentence


def test_month_is_local_when_the_formula_reads_it_in_utc(generator):
    dates = pd.date_range("2015-01-01", periods=72, freq="MS", tz="Asia/Tokyo")
    frame = pd.DataFrame({"date": dates, "y": 20 * (dates.month == 7) + generator.normal(size=72)})
    explanation = fit_and_explain(frame, "y ~ factor(month(date))", rt.OLS(unseen="average"))
    assert parse_extremes(get_sentence(explanation, "date"))[0] == "in July"


def test_season_is_found_when_the_year_is_also_a_column(generator):
    dates = pd.date_range("2010-01-01", "2019-12-31", freq="W")
    y = 10 * np.cos(2 * np.pi * (dates.day_of_year - 196) / 365) + generator.normal(size=len(dates))
    explanation = fit_and_explain(
        pd.DataFrame({"year": dates.year, "date": dates, "y": y}), "y", "ols"
    )
    expected = ("in July", "in January", pytest.approx(20, rel=0.05))
    assert parse_extremes(explanation.drivers[0].sentence) == expected
    assert len(explanation.tables()["effects"].loc["date (month)"]) == 12
    assert explanation.build_plots()["effect_1_month"].table["value"].iloc[0] == "January"


@pytest.mark.parametrize("day_count", [25, 800])
def test_level_shift_is_not_reported_as_a_cycle(generator, day_count):
    dates = pd.date_range("2021-01-01", periods=day_count).repeat(800 // day_count)
    frame = pd.DataFrame({"date": dates, "y": 30 * (dates >= dates[430])})
    frame["y"] += generator.normal(size=800)
    explanation = fit_and_explain(frame, "y", "forest")
    assert parse_change(get_sentence(explanation, "date"))[2] == pytest.approx(30, rel=0.05)
    assert not explanation.components["date"]


@pytest.mark.parametrize("weekday_effect", [0, 30])
def test_short_trend_is_separated_from_the_weekday(generator, weekday_effect):
    dates = pd.date_range("2023-01-02", periods=40).repeat(4)
    y = (dates - dates[0]).days + weekday_effect * (dates.day_name() == "Friday")
    frame = pd.DataFrame({"date": dates, "y": y + generator.normal(size=160) / 10})
    sentence = get_sentence(fit_and_explain(frame, "y", "ols"), "date")
    assert parse_daily_slope(sentence) == pytest.approx(1, rel=0.03)
    assert ("highest where date is a Friday" in sentence) == bool(weekday_effect)
    assert ("highest" in sentence) == bool(weekday_effect)


def test_weekday_belongs_to_the_right_one_of_two_close_dates(generator):
    ordered = pd.date_range("2022-01-01", periods=500)
    shipped = ordered + pd.to_timedelta(generator.integers(1, 9, 500), "D")
    y = 10 * (shipped.day_name() == "Friday") + generator.normal(size=500)
    explanation = fit_and_explain(
        pd.DataFrame({"ordered": ordered, "shipped": shipped, "y": y}), "y", "ols"
    )
    assert explanation.drivers[0].name == "shipped"
    assert parse_extremes(explanation.drivers[0].sentence)[0] == "a Friday"


@pytest.mark.parametrize(
    ("noise", "coefficients"),
    [(0.2, (0.5, -1)), (0.2, (1, 3)), (0.15, (1, -1)), (0.05, (2, -0.5)), (0.005, (-100, 100))],
)
def test_correlated_features_recover_their_coefficients(generator, noise, coefficients):
    a = generator.normal(size=1000)
    frame = pd.DataFrame({"a": a, "b": a + noise * generator.normal(size=1000)})
    frame["y"] = frame @ np.array(coefficients) + generator.normal(size=1000) / 30
    explanation = fit_and_explain(frame, "y ~ a + b", "ols")
    for name, other, coefficient in zip("ab", "ba", coefficients, strict=True):
        sentence = get_sentence(explanation, name)
        assert parse_slope(sentence) == pytest.approx(coefficient, rel=0.1)
        assert sentence.endswith(f"at the same {other}.")
        assert abs(parse_change(sentence)[2]) <= 1.005 * np.ptp(frame["y"])


@pytest.mark.parametrize("model", ["forest", "boost"])
def test_trees_give_a_correlated_pair_opposite_signs(generator, model):
    a = generator.normal(size=1500)
    frame = pd.DataFrame({"a": a, "b": a + 0.2 * generator.normal(size=1500)})
    frame["y"] = frame["a"] - 1.5 * frame["b"] + generator.normal(size=1500) / 30
    explanation = fit_and_explain(frame, "y ~ a + b", model)
    assert (
        parse_slope(get_sentence(explanation, "a"))
        > 0
        > parse_slope(get_sentence(explanation, "b"))
    )


@pytest.mark.parametrize("model", ["ols", "forest"])
@pytest.mark.parametrize(("decimals", "noise"), [(0, 0.05), (1, 1), (4, 1)])
def test_one_quantity_in_two_units_has_one_joint_effect(generator, model, decimals, noise):
    celsius = generator.uniform(0, 30, 2400)
    frame = pd.DataFrame({"celsius": celsius, "fahrenheit": (1.8 * celsius + 32).round(decimals)})
    frame["y"] = 2 * celsius + noise * generator.normal(size=2400)
    explanation = fit_and_explain(frame, "y ~ celsius + fahrenheit", model)
    (driver,) = explanation.drivers
    assert driver.sentence.startswith("As celsius (with fahrenheit) goes")
    assert parse_slope(driver.sentence) == pytest.approx(2, rel=0.07)
    slope = np.polyfit(*explanation.effects["fahrenheit"].to_numpy().T, 1)[0]
    assert slope == pytest.approx(2 / 1.8, rel=0.07)


def make_clustered_data(generator, is_confounded):
    """Return data where x is 1 to 8, or 24. If `is_confounded`, tax is 666 only where x is 24."""
    is_far = generator.random(500) < 0.25
    x = np.where(is_far, 24.0, generator.integers(1, 9, 500))
    tax = np.where(is_far & is_confounded, 666, generator.uniform(200, 450, 500))
    return pd.DataFrame({"x": x, "tax": tax, "y": x + tax / 20 + generator.normal(size=500)})


def test_curve_stops_where_a_step_leaves_the_joint_support(generator):
    frame = make_clustered_data(generator, is_confounded=True)
    frame["y"] += 30 * (frame["x"] == 24)
    sentence = get_sentence(fit_and_explain(frame, "y ~ x * tax", "ols"), "x")
    assert parse_change(sentence) == ("1", "8", pytest.approx(7, rel=0.1))
    pattern = rf"Where x is above 8, predicted y is {NUMBER} higher than elsewhere, but tax differs"
    expected = frame.groupby(frame["x"] > 8)["y"].mean().diff().iloc[-1]
    assert parse_number(re.search(pattern, sentence)[1]) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("is_confounded", "jump", "model"), [(True, 0, "ols"), (False, 30, "forest")]
)
def test_curve_crosses_an_empty_interval_if_linear_or_unconfounded(
    generator, is_confounded, jump, model
):
    frame = make_clustered_data(generator, is_confounded)
    frame["y"] += jump * (frame["x"] == 24)
    sentence = get_sentence(fit_and_explain(frame, "y ~ x + tax", model), "x")
    assert parse_change(sentence) == ("1", "24", pytest.approx(23 + jump, rel=0.05))


def test_boston_stepwise_effects_stay_within_the_responses_range():
    frame = load_dataset("boston")
    explanation = fit_and_explain(frame, "medv ~ .^2", "stepwise")
    for name in ("rad", "tax"):
        assert explanation.effects[name]["prediction"].between(5, 50).all()
    assert explanation.effects["rad"]["value"].tolist() == list(range(1, 9))


def test_levels_that_do_not_overlap_are_compared_on_observed_rows(generator):
    is_large = generator.random(300) < 0.5
    size = np.where(is_large, 100, 0) + generator.normal(size=300)
    y = np.where(is_large, 5 + (size - 100), -size) + generator.normal(size=300) / 10
    frame = pd.DataFrame({"kind": np.where(is_large, "large", "small"), "size": size})
    frame["y"] = y + 2 * (size - 100) * is_large
    sentence = get_sentence(fit_and_explain(frame, "y ~ kind * size", "ols"), "kind")
    expected = frame.groupby("kind")["y"].mean().diff().abs().iloc[-1]
    assert parse_extremes(sentence) == ("large", "small", pytest.approx(expected, rel=0.02))
    assert sentence.endswith("other variables differ there too.")


def make_claims_data(generator):
    """Return data in which the young have the higher rate (0.4 against 0.1) but fewer claims."""
    age = generator.choice(["young", "old"], 600)
    years = np.where(age == "young", 40, 400) * generator.uniform(0.5, 1.5, 600)
    claims = generator.poisson(years * np.where(age == "young", 0.4, 0.1))
    return pd.DataFrame({"age": age, "years": years, "log_years": np.log(years), "n": claims})


@pytest.mark.parametrize(
    ("formula", "model", "family", "unit"),
    [
        ("n ~ age + offset(log(years))", "glm", "poisson", "years"),
        ("n ~ age + offset(log(years))", "boost", "poisson", "years"),
        ("n ~ age + offset(log(years))", PoissonRegressor(alpha=0), "poisson", "years"),
        ("n ~ age + years + offset(log(years))", "glm", "poisson", "years"),
        ("n ~ age + offset(log_years)", "glm", "poisson", "exp(log_years)"),
        ("log(n) ~ age + offset(log(years))", "ols", "gaussian", "years"),
        ("log10(n) ~ age + offset(log10(years))", "tree", "gaussian", "years"),
    ],
)
def test_effects_under_an_exposure_are_rates(generator, formula, model, family, unit):
    explanation = fit_and_explain(make_claims_data(generator), formula, model, family=family)
    sentence = get_sentence(explanation, "age")
    assert sentence.startswith(f"Predicted n per unit of {unit} is highest")
    assert parse_extremes(sentence) == ("young", "old", pytest.approx(0.3, rel=0.1))
    table = explanation.tables()["effects"].loc["age"]
    assert table["prediction"].tolist() == pytest.approx([0.1, 0.4], rel=0.1)
    assert set(table["quantity"]) == {f"n per unit of {unit}"}
    assert explanation.build_plots()["effect_1"].qualifier == f"per unit of {unit}"


@pytest.mark.parametrize("model", ["ols", "tree"])
def test_effects_under_an_additive_offset_are_net_of_it(generator, model):
    team = generator.choice(["a", "b"], 300)
    budget = np.where(team == "a", 100, 500) + generator.normal(0, 20, 300)
    frame = pd.DataFrame({"team": team, "budget": budget})
    frame["cost"] = budget + np.where(team == "a", 30, 10) + generator.normal(size=300)
    explanation = fit_and_explain(frame, "cost ~ team + offset(budget)", model)
    assert explanation.drivers[0].sentence.startswith(
        "Predicted cost minus budget is highest where team"
    )
    assert explanation.effects["team"]["prediction"].tolist() == pytest.approx([30, 10], abs=0.3)


def test_offset_under_another_link_is_held_fixed(generator):
    frame = pd.DataFrame({"x": generator.normal(size=600), "prior": generator.normal(size=600)})
    frame["y"] = generator.binomial(1, 1 / (1 + np.exp(-2 * frame["x"] - frame["prior"])))
    explanation = fit_and_explain(frame, "y ~ x + offset(prior)", "glm", family="binomial")
    assert explanation.quantity == "y"
    assert explanation.drivers[0].sentence.endswith("at the same prior.")


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([*range(30_000, 90_000, 1000), 250_000]),
        pd.Series(range(1950, 1966)),
        pd.Series(np.arange(300) / 10),
        pd.Series(pd.date_range("2020-01-01", periods=45)),
        pd.Series(pd.date_range("2020-01-01", periods=900, tz="Europe/Berlin")),
        pd.Series(pd.date_range("2020-01-01", periods=50, freq="h")),
    ],
)
def test_logged_effects_omit_rare_and_extreme_values(generator, values):
    y = (values - values.min()) / np.ptp(values) + generator.normal(size=len(values)) / 100
    explanation = fit_and_explain(pd.DataFrame({"x": values, "y": y}), "y ~ x", "ols")
    logged = explanation.tables()["effects"].loc["x", "value"].infer_objects()
    values = values.dt.tz_localize(None) if values.dtype.kind == "M" else values
    assert len(logged) > 5
    assert not logged.isin(values).any()
    assert logged.between(values.iloc[2], values.iloc[-3]).all()


def test_table_of_four_rows_logs_no_effect():
    frame = pd.DataFrame({"x": [1.0, 2, 3, 4], "y": [2.0, 4.1, 6, 8.1]})
    explanation = fit_and_explain(frame, "y ~ x", "ols")
    assert explanation.effects["x"].empty
    assert "too few rows" in describe_no_effect(
        ["x"], Effect(table=explanation.effects["x"], variance=1.0)
    )


def test_common_values_are_logged_exactly():
    sorted_values = np.repeat([0.123, 1.456, 2.789, 9.0], [3, 3, 3, 1])
    assert mask_rare_values(np.unique(sorted_values), sorted_values, False).tolist() == [
        0.123,
        1.456,
        2.789,
    ]


def test_level_of_two_rows_is_not_logged(generator):
    who = np.array(["a"] * 50 + ["b"] * 50 + ["Ann Smith"] * 2)
    frame = pd.DataFrame({"who": who, "y": 5 * (who != "a") + generator.normal(size=102)})
    explanation = fit_and_explain(frame, "y ~ who", rt.OLS(unseen="average"))
    assert explanation.effects["who"]["value"].tolist() == ["a", "b"]
