"""Constructs the components of an established link."""

from functools import partial

from zbroker.ipc.store_client import StoreClient
from zbroker.ipc.worker_channels import WorkerChannels
from zbroker.network.advertisements import DemandAdvertiser
from zbroker.network.demand_table import DemandTable
from zbroker.network.forwarding_controller import ForwardingController
from zbroker.network.local_demand import LocalDemandTracker
from zbroker.network.receiver import LinkReceiver
from zbroker.network.sender import LinkSender
from zbroker.queue.drop_counter import DropCounter
from zbroker.routing.catalog import Catalog
from zbroker.routing.router import Router
from zbroker.services.dead_letters import DeadLetterHandler
from zbroker.services.destination_manager import DestinationManager
from zbroker.services.detached_deliveries import DetachedDeliveries
from zbroker.services.flow_control import FlowControl
from zbroker.session.consumer_manager import ConsumerManager


class LinkComponentFactory:
    """Binds the per-worker constructor arguments of each component, so that a link passes only the per-link ones."""

    def __init__(
        self,
        *,
        local_name: str,
        channels: WorkerChannels,
        store: StoreClient,
        catalog: Catalog,
        router: Router,
        flow_control: FlowControl,
        destinations: DestinationManager,
        dead_letter_handler: DeadLetterHandler,
        consumers: ConsumerManager,
        detached_deliveries: DetachedDeliveries,
        drop_counter: DropCounter,
        demand_table: DemandTable,
        local_demand: LocalDemandTracker,
    ) -> None:
        run_queue = channels.run_queue
        self.create_sender = partial(
            LinkSender, channels, store, catalog, consumers, dead_letter_handler, detached_deliveries
        )
        self.create_receiver = partial(
            LinkReceiver,
            run_queue,
            store,
            catalog,
            router,
            flow_control,
            destinations,
            drop_counter,
            demand_table,
            local_name,
        )
        self.create_forwarding_controller = partial(
            ForwardingController, run_queue, catalog, destinations, demand_table
        )
        self.create_demand_advertiser = partial(DemandAdvertiser, run_queue, demand_table, local_demand)
