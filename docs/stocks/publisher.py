"""Publishes random prices until it is interrupted: publisher.py URI CSCO ORCL"""

import random
import sys
import time
from contextlib import suppress

import zbroker

uri, *stocks = sys.argv[1:]
prices = {stock: random.uniform(10, 100) for stock in stocks}

with zbroker.connect(uri) as connection, suppress(KeyboardInterrupt):
    producers = {stock: connection.producer(f"topic://STOCKS.{stock}", persistent=False) for stock in stocks}
    while True:
        for stock, old_price in prices.items():
            price = prices[stock] = old_price * random.uniform(0.99, 1.01)
            quote = {"stock": stock, "price": price, "offer": price * 1.001, "up": price > old_price}
            print(f"Sending: {quote} on destination: topic://STOCKS.{stock}", flush=True)
            producers[stock].send(quote)
        time.sleep(0.1)
