"""Promotion, monitoring, retraining and a rollback, on synthetic hourly demand."""

from pathlib import Path

import numpy as np
import pandas as pd

import regtrack as rt

STUDY = Path(__file__).with_name("demand.toml")
CHAMPION = "models:/demand@champion"

random = np.random.default_rng(0)
timestamps = pd.date_range("2025-01-01", "2025-12-31 23:00", freq="h")
temperature = (
    12 - 9 * np.cos(2 * np.pi * timestamps.day_of_year / 365) + random.normal(0, 3, len(timestamps))
)
rain = random.random(len(timestamps)) < 0.15
mean = 180 + 70 * np.sin(np.pi * timestamps.hour / 24) ** 2 + 3 * temperature - 50 * rain
mean += 45 * (timestamps >= "2025-10-01")  # a new station opens
hours = pd.DataFrame({"when": timestamps, "temperature": np.round(temperature, 1), "rain": rain})
hours["demand"] = np.round(random.normal(mean, 20))


def write_months(first_month, last_month):
    path = Path(f"demand_{first_month}_to_{last_month}.csv")
    hours[hours["when"].dt.month.between(first_month, last_month)].to_csv(path, index=False)
    return path


# The last tenth is held out for evaluation. The registered model is refitted on all eight months.
first_decision = rt.run_file(STUDY, data=write_months(1, 8)).promote("demand")
print(first_decision.message)

september = rt.monitor(CHAMPION, write_months(9, 9))
october = rt.monitor(CHAMPION, write_months(10, 10))
print(september, october, sep="\n")

# Retraining is the same study on newer rows. It is promoted only if it beats the champion.
second_decision = rt.run_file(STUDY, data=write_months(1, 11)).promote("demand")
december = rt.monitor(CHAMPION, write_months(12, 12))
print(second_decision.message, december, sep="\n")

rollback_decision = rt.rollback("demand")
print(rollback_decision.message)
