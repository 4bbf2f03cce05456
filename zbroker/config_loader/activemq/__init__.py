"""The `activemq.xml` reader. To support another element or attribute, add it to an `ElementRule` under `broker.py`."""
