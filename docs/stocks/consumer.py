"""Prints the prices of some stocks until it is interrupted: consumer.py URI CSCO ORCL"""

import sys
from contextlib import suppress

import zbroker

uri, *stocks = sys.argv[1:]

with zbroker.connect(uri) as connection, suppress(KeyboardInterrupt):
    for message in connection.consumer(",".join(f"topic://STOCKS.{stock}" for stock in stocks)):
        quote = message.body
        direction = "up" if quote["up"] else "down"
        print(f"{quote['stock']} {quote['price']:.2f} {quote['offer']:.2f} {direction}", flush=True)
        message.ack()
