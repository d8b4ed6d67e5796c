//! What the simulated broker shows of its queues.

use super::world::{InjectedFault, POOLS, SimulatedWorld, pool_index};
use crate::model::{BrokerSnapshot, Consumer, Counters, QueueFault, QueueReading, QueueStats};

pub fn snapshot(world: &SimulatedWorld) -> BrokerSnapshot {
    let mut snapshot = BrokerSnapshot::default();
    for (pool, name) in POOLS.into_iter().enumerate() {
        snapshot.queues.insert(name.into(), read_queue(world, pool));
    }
    snapshot
}

fn read_queue(world: &SimulatedWorld, pool: usize) -> Result<QueueReading, QueueFault> {
    if world.has(InjectedFault::QueueDeleted(pool)) {
        return Err(QueueFault::Missing { queue: POOLS[pool].into(), vhost: "/".into() });
    }
    let queue = &world.queues[pool];
    let stats = QueueStats {
        counters: Some(Counters { live: true, ..queue.counters }),
        unacked: Some(world.unacked(pool)),
        ..QueueStats::default()
    };
    Ok(QueueReading {
        ready: queue.ready.len() as u64,
        consumers: world.consumers_of(pool).count() as u32,
        stats: if world.has(InjectedFault::BrokerApisDown) { None } else { Some(stats) },
        ..QueueReading::default()
    })
}

pub fn consumers(world: &SimulatedWorld, queue: &str) -> Vec<Consumer> {
    let consumers = world.consumers_of(pool_index(queue)).map(|worker| {
        let unacked = u64::from(worker.holds_unacked());
        let delivered = u64::from(worker.messages_taken);
        let counters = Counters { delivered, finished: delivered - unacked, ..Counters::default() };
        // A channel has no counters before its first delivery.
        let counters = (delivered > 0).then_some(counters);
        Consumer { address: worker.address, unacked: Some(unacked), counters }
    });
    consumers.collect()
}
