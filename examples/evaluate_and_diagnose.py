"""Evaluate a model, then the same model behind a false defence."""

from digits import test_set, trained_network

import fw_plugins

model, data = trained_network(), test_set()


def rounding(x):
    return model((x * 255).round() / 255)


print(fw_plugins.run_evaluation(model, data, "runs/example", eps=[0.025, 0.05, 0.1]))
print(fw_plugins.evaluate(rounding, data, eps=0.1, effort="quick"))

diagnosis = fw_plugins.diagnose(rounding, data, eps=0.1, n=100)
fw_plugins.write_diagnosis(diagnosis, "runs/diagnosis.html")
print(diagnosis)
