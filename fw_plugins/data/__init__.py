"""The data layer, which turns any source of samples into a ``Dataset`` in a model's terms.

There are two ways in: ``named.load_data`` for names, files and tables, and ``convert.as_dataset``
for whatever a caller passes as data. All other code sees only a ``dataset.Dataset``.
"""
