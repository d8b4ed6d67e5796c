//! The messages between the instances of a project: heartbeats, overrides, pushed metrics and reports.
//!
//! A standby sends heartbeats, and the leader replies. An instance that is alone publishes nothing.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    context::TaskContext,
    election::{HEARTBEAT_INTERVAL, PEER_TIMEOUT},
    instance_report::InstanceReport,
    peers::PeerReport,
};
use crate::{control::OverrideTable, model::Role, sources::Push};

/// Messages beyond this many are dropped while they wait. The next one repeats the whole state.
const BUFFERED_MESSAGES: usize = 64;

/// Instances of different releases exchange this during an upgrade, so only optional fields may be
/// added.
#[derive(Serialize, Deserialize)]
struct PeerMessage {
    /// A random number, by which an instance recognises its own messages.
    #[serde(rename = "from")]
    sender: u64,
    #[serde(rename = "leads")]
    is_leader: bool,
    #[serde(rename = "holds")]
    overrides: OverrideTable,
    pools: BTreeSet<String>,
    push: Option<Push>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "if_readable")]
    report: Option<InstanceReport>,
}

/// A report that this release cannot read must not cost the rest of its message.
fn if_readable<'de, D: Deserializer<'de>>(report: D) -> Result<Option<InstanceReport>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(report)?).ok())
}

/// What another instance has told this one.
pub(super) enum PeerUpdate {
    Overrides(OverrideTable),
    Push(Push),
    Report(PeerReport),
    /// One of this instance's pools that the leader does not have, if there is any.
    PoolUnknownToLeader(Option<String>),
}

/// The event loop's handle for what the other instances are told.
pub(super) struct Gossip {
    /// This instance's id in its messages.
    pub id: u64,
    report: watch::Sender<Option<InstanceReport>>,
    overrides: watch::Sender<OverrideTable>,
    pools: watch::Sender<BTreeSet<String>>,
    pushes: mpsc::Sender<Push>,
}

/// The task that exchanges the messages.
pub(super) struct GossipTask {
    context: Arc<TaskContext>,
    id: u64,
    report: watch::Receiver<Option<InstanceReport>>,
    overrides: watch::Receiver<OverrideTable>,
    pools: watch::Receiver<BTreeSet<String>>,
    pushes: mpsc::Receiver<Push>,
    updates: mpsc::Sender<PeerUpdate>,
    peer_heard_at: Option<Instant>,
    pool_unknown_to_leader: Option<String>,
}

impl Gossip {
    pub fn new(context: Arc<TaskContext>, updates: mpsc::Sender<PeerUpdate>) -> (Self, GossipTask) {
        let (push_sender, push_receiver) = mpsc::channel(BUFFERED_MESSAGES);
        let handle = Self {
            id: rand::random(),
            report: watch::Sender::default(),
            overrides: watch::Sender::default(),
            pools: watch::Sender::default(),
            pushes: push_sender,
        };
        let task = GossipTask {
            context,
            id: handle.id,
            report: handle.report.subscribe(),
            overrides: handle.overrides.subscribe(),
            pools: handle.pools.subscribe(),
            pushes: push_receiver,
            updates,
            peer_heard_at: None,
            pool_unknown_to_leader: None,
        };
        (handle, task)
    }

    pub fn share_overrides(&self, overrides: &OverrideTable) {
        if *self.overrides.borrow() != *overrides {
            self.overrides.send_replace(overrides.clone());
        }
    }

    pub fn share_pools(&self, names: Vec<String>) {
        self.pools.send_replace(names.into_iter().collect());
    }

    pub fn share_report(&self, report: Option<InstanceReport>) {
        self.report.send_replace(report);
    }

    pub fn share_push(&self, push: Push) {
        _ = self.pushes.try_send(push);
    }
}

impl GossipTask {
    /// Runs until it is dropped.
    pub async fn run(&mut self) {
        let (outgoing, to_broker) = mpsc::channel(BUFFERED_MESSAGES);
        let (from_broker, incoming) = mpsc::channel(BUFFERED_MESSAGES);
        let context = self.context.clone();
        let transport =
            context.connections.coordination.gossip(&context.project, to_broker, from_broker);
        tokio::join!(transport, self.exchange(incoming, outgoing));
    }

    async fn exchange(
        &mut self,
        mut incoming: mpsc::Receiver<Vec<u8>>,
        outgoing: mpsc::Sender<Vec<u8>>,
    ) {
        let mut heartbeats = interval(HEARTBEAT_INTERVAL);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut push = None;
            let should_send = tokio::select! {
                biased;
                Ok(()) = self.overrides.changed() => self.has_peer(),
                _ = heartbeats.tick() => self.context.election.is_standby(),
                Some(pushed) = self.pushes.recv() => {
                    push = Some(pushed);
                    self.has_peer()
                }
                Some(bytes) = incoming.recv() => self.receive(&bytes).await,
            };
            if should_send && let Ok(bytes) = serde_json::to_vec(&self.message(push)) {
                _ = outgoing.try_send(bytes);
            }
        }
    }

    /// Passes on what is new in a message. Returns whether the message calls for a reply.
    async fn receive(&mut self, bytes: &[u8]) -> bool {
        let message = match serde_json::from_slice::<PeerMessage>(bytes) {
            Ok(message) if message.sender != self.id => message,
            _ => return false,
        };
        self.peer_heard_at = Some(Instant::now());
        let mut updates = Vec::from_iter(message.push.map(PeerUpdate::Push));
        if message.overrides != *self.overrides.borrow() {
            updates.push(PeerUpdate::Overrides(message.overrides));
        }
        if message.is_leader {
            self.context.election.record_leader_reply();
            let unknown = self.pools.borrow().difference(&message.pools).next().cloned();
            if unknown != self.pool_unknown_to_leader {
                self.pool_unknown_to_leader.clone_from(&unknown);
                updates.push(PeerUpdate::PoolUnknownToLeader(unknown));
            }
        }
        if let Some(report) = message.report {
            let PeerMessage { sender, is_leader, pools, .. } = message;
            updates.push(PeerUpdate::Report(PeerReport { sender, is_leader, pools, report }));
        }
        for update in updates {
            _ = self.updates.send(update).await;
        }
        self.is_leader() && !message.is_leader
    }

    fn message(&self, push: Option<Push>) -> PeerMessage {
        PeerMessage {
            sender: self.id,
            is_leader: self.is_leader(),
            overrides: self.overrides.borrow().clone(),
            pools: self.pools.borrow().clone(),
            push,
            report: self.report.borrow().clone(),
        }
    }

    fn has_peer(&self) -> bool {
        self.peer_heard_at.is_some_and(|at| at.elapsed() < PEER_TIMEOUT)
    }

    fn is_leader(&self) -> bool {
        self.context.election.role() == Some(Role::Leader)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_messages_of_0_1_are_read_and_written_the_same() {
        let lines = include_str!("../../tests/fixtures/0.1/peer-messages.jsonl").lines();
        let mut messages = Vec::new();
        for line in lines {
            let message: PeerMessage = serde_json::from_str(line).unwrap();
            assert_eq!(serde_json::to_string(&message).unwrap(), line);
            messages.push(message);
        }
        assert_eq!(
            Vec::from_iter(messages.iter().map(|it| it.is_leader)),
            [false, true, true, false]
        );
        assert_eq!(messages[2].overrides["exports"].value.unwrap().workers, Some(12));
        let push = Push { name: "orders_per_hour".into(), value: 1200.5, expires: None };
        assert_eq!(messages[3].push, Some(push));
    }

    #[test]
    fn a_report_is_read_and_one_of_a_later_release_does_not_cost_the_message() {
        let report_in = |report: &str| {
            let text =
                format!(r#"{{"from":1,"leads":false,"holds":{{}},"pools":[],"report":{report}}}"#);
            serde_json::from_str::<PeerMessage>(&text).unwrap().report
        };
        let report = report_in(r#"{"engine": "e", "impaired": {"a": "unable"}, "later": 1}"#);
        assert_eq!(report.unwrap().engine.as_deref(), Some("e"));
        assert_eq!(report_in(r#"{"impaired": {"a": "later"}}"#), None);
    }
}
