//! What this instance knows of the others, from their reports, and what follows from that: which
//! workers a pool has elsewhere, who is to drain them, and whether another instance should lead.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tokio::time::Instant;

use super::{
    election::PEER_TIMEOUT,
    handover::{Abilities, Ability, is_better},
    instance_report::{DrainOrder, InstanceReport, REPORT_LIFETIME},
    reconcilers::{Instructions, Reconcilers, StandbyOrder},
    remote_workers::{RemoteWorkers, Reporter},
};
use crate::{
    control::{DesiredStateUpdate, EngineStatus},
    model::{DesiredState, ObservedWorkers},
};

/// A report, with the part of its message that tells who sent it.
pub(super) struct PeerReport {
    pub sender: u64,
    pub is_leader: bool,
    pub pools: BTreeSet<String>,
    pub report: InstanceReport,
}

pub(super) struct Peers {
    own_id: u64,
    started_at: Instant,
    last_heard_at: Option<Instant>,
    /// By their id.
    standbys: BTreeMap<u64, Standby>,
    /// This and the next two are by the name of the pool.
    remote_workers: BTreeMap<String, RemoteWorkers>,
    orders_given: BTreeMap<String, Vec<DrainOrder>>,
    orders_received: BTreeMap<String, DrainOrder>,
}

struct Standby {
    abilities: Abilities,
    heard_at: Instant,
}

impl Peers {
    pub fn new(own_id: u64) -> Self {
        Self {
            own_id,
            started_at: Instant::now(),
            last_heard_at: None,
            standbys: BTreeMap::new(),
            remote_workers: BTreeMap::new(),
            orders_given: BTreeMap::new(),
            orders_received: BTreeMap::new(),
        }
    }

    /// Whether any other instance has sent a report recently.
    pub fn any(&self) -> bool {
        self.last_heard_at.is_some_and(|at| at.elapsed() < PEER_TIMEOUT)
    }

    pub fn receive(&mut self, PeerReport { sender, is_leader, pools, report }: PeerReport) {
        let InstanceReport { uptime, impaired, engine, workers, orders } = report;
        let now = Instant::now();
        self.last_heard_at = Some(now);
        if is_leader {
            self.standbys.remove(&sender);
            let own_order = |(pool, orders): (String, Vec<DrainOrder>)| {
                Some((pool, orders.into_iter().find(|order| order.to == self.own_id)?))
            };
            self.orders_received = orders.into_iter().filter_map(own_order).collect();
        } else {
            let mut abilities =
                Abilities::from_iter(pools.into_iter().map(|it| (it, Ability::Full)));
            abilities.extend(impaired);
            self.standbys.insert(sender, Standby { abilities, heard_at: now });
        }

        let Some(engine) = engine else { return };
        let reporter = Reporter { id: sender, is_standby: !is_leader, uptime };
        for (pool, workers) in workers {
            let workers = workers.into_iter().map(Into::into).collect();
            self.remote_workers.entry(pool).or_default().record(&engine, reporter, workers);
        }
    }

    /// Forgets the standbys that are gone, and the pools that this instance does not have.
    pub fn evict(&mut self, has_pool: impl Fn(&str) -> bool) {
        self.standbys.retain(|_, standby| standby.heard_at.elapsed() < REPORT_LIFETIME);
        self.remote_workers.retain(|pool, remote| has_pool(pool) && !remote.is_empty());
        self.orders_given.retain(|pool, _| has_pool(pool));
    }

    /// The ids of the standbys that would be a better leader than this instance.
    pub fn better_standbys(&self, own: &Abilities, discovery_fails: bool) -> Vec<u64> {
        let better = (self.standbys.iter())
            .filter(|(_, standby)| is_better(&standby.abilities, own, discovery_fails));
        better.map(|(&id, _)| id).collect()
    }

    /// Completes what this instance's engines show, for the control loop. Returns the pools that
    /// have gained workers whose consumers were already there.
    pub fn add_remote_workers(
        &mut self,
        statuses: &mut BTreeMap<String, EngineStatus>,
    ) -> Vec<String> {
        let mut discoveries = Vec::new();
        for (pool, status) in statuses {
            if let Some(remote) = self.remote_workers.get_mut(pool)
                && let Some(workers) = &mut status.workers
            {
                if remote.take_discovery(workers) {
                    discoveries.push(pool.clone());
                }
                *workers = Arc::new(remote.added_to(workers));
            }
        }
        discoveries
    }

    /// Turns the control loop's update for a whole pool into the instructions for its reconciler,
    /// which has the `local` workers. A leader also notes its orders for the standbys.
    pub fn instructions(
        &mut self,
        update: &DesiredStateUpdate,
        local: Option<&ObservedWorkers>,
        is_paused: bool,
    ) -> Instructions {
        let pool = &*update.pool;
        let order = self.orders_received.get(pool).filter(|_| !is_paused);
        let mut instructions = Instructions {
            desired: update.desired,
            activity: update.activity,
            order: order.and_then(|order| self.standby_order(order, update)),
        };
        self.orders_given.remove(pool);
        let (Some(remote), Some(local)) = (self.remote_workers.get_mut(pool), local) else {
            return instructions;
        };
        remote.prune(local, update.activity);
        if remote.is_empty() {
            return instructions;
        }
        instructions.activity = update.activity.map(|activity| remote.subtracted_from(activity));
        if let Some(desired) = update.desired {
            let (own_part, orders) = remote.divide(desired, local);
            instructions.desired = Some(own_part);
            self.orders_given.insert(pool.into(), orders);
        }
        instructions
    }

    /// `None` while this standby's own readings are stale, as nothing is stopped without them.
    fn standby_order(
        &self,
        order: &DrainOrder,
        update: &DesiredStateUpdate,
    ) -> Option<StandbyOrder> {
        let activity = update.activity?;
        let desired = DesiredState {
            count: order.keep,
            // A reconciler starts nothing beyond this.
            max: 0,
            idle: order.idle && activity.ready == 0,
            signal_response: order.signal_response,
            ..DesiredState::default()
        };
        let reported_at = self.started_at.checked_add(order.in_reply_to)?;
        Some(StandbyOrder { desired, reported_at })
    }

    pub fn own_report(
        &self,
        reconcilers: &Reconcilers,
        mut abilities: Abilities,
    ) -> InstanceReport {
        abilities.retain(|_, ability| *ability != Ability::Full);
        let mut report = InstanceReport {
            uptime: self.started_at.elapsed(),
            impaired: abilities,
            orders: self.orders_given.clone(),
            ..InstanceReport::default()
        };
        for (pool, observed) in reconcilers.workers_to_report() {
            let Some(engine) = &observed.engine_id else { continue };
            report.engine = Some(engine.to_string());
            report.workers.insert(pool.into(), observed.workers.iter().map(Into::into).collect());
        }
        report
    }
}
