//! The leader lock: an exclusive queue, which the broker frees when its holder's connection ends.

use std::{sync::Arc, time::Duration};

use lapin::{
    Channel, Connection,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{
    amqp::{ACCESS_REFUSED, DEADLINE, RESOURCE_LOCKED, refusal},
    management::Management,
    wanted::OURS,
};
use crate::model::sha256_hex;

/// Each refusal is an error in the broker's log, so a permission is tried again only this often.
pub(super) const REFUSAL_LASTS: Duration = Duration::from_mins(1);
/// A longer project name would not fit in the name of a queue.
const LONGEST_PROJECT: usize = 200;

/// What came of a try for the lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockOutcome {
    Ours,
    Theirs,
    /// The user may not declare the queue.
    Forbidden,
    /// The last try to connect has failed.
    Unreachable,
    /// The connection broke, and it is too early to tell why.
    Unknown,
}

/// One connection's way to the lock.
pub(super) struct Lock {
    pub connection: Arc<Connection>,
    channel: Mutex<(Option<Channel>, Option<Instant>)>,
}

impl Lock {
    pub fn new(connection: Arc<Connection>) -> Self {
        Self { connection, channel: Mutex::default() }
    }

    /// Since RabbitMQ 4.2 the queue outlasts its node, and then the next name stands in for it.
    /// Each claim begins at the first, so the holder of a later one yields when an earlier is held.
    pub async fn claim(&self, project: &str, management: &Management) -> LockOutcome {
        let mut queue = name("lock", project);
        for next in 2.. {
            match self.take(&queue).await {
                LockOutcome::Theirs if management.is_stranded(&queue).await => {}
                claim => return claim,
            }
            queue = name(&format!("lock{next}"), project);
        }
        LockOutcome::Unknown
    }

    /// Taking the lock and making sure of it are the same request, so one that was deleted by
    /// hand is taken again.
    async fn take(&self, queue: &str) -> LockOutcome {
        let (kept, refused) = &mut *self.channel.lock().await;
        if refused.is_some_and(|at| at.elapsed() < REFUSAL_LASTS) {
            return LockOutcome::Forbidden;
        }
        let declare = async {
            let channel = match kept.take() {
                Some(channel) => channel,
                None => self.connection.create_channel().await?,
            };
            declare_own(&channel, queue, &[]).await.map(|()| *kept = Some(channel))
        };
        let Ok(outcome) = timeout(DEADLINE, declare).await else { return LockOutcome::Unknown };
        match outcome.map_err(|error| refusal(&error)) {
            Ok(()) => LockOutcome::Ours,
            Err(Some((RESOURCE_LOCKED, _))) => LockOutcome::Theirs,
            Err(Some((ACCESS_REFUSED, _))) => {
                *refused = Some(Instant::now());
                LockOutcome::Forbidden
            }
            Err(_) => LockOutcome::Unknown,
        }
    }
}

/// The name of a project's queue or exchange of this kind.
pub(super) fn name(kind: &str, project: &str) -> String {
    if project.len() <= LONGEST_PROJECT {
        return format!("{OURS}{kind}.{project}");
    }
    format!("{OURS}{kind}.{}", sha256_hex(project))
}

/// Declares a queue that goes away with our connection, or with its last consumer.
pub(super) async fn declare_own(
    channel: &Channel,
    name: &str,
    limits: &[(&str, i32)],
) -> lapin::Result<()> {
    let ours = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
    let mut arguments = FieldTable::default();
    for &(limit, value) in limits {
        arguments.insert(limit.into(), AMQPValue::LongInt(value));
    }
    // Whatever the policies say, a full queue of ours must not refuse the user's messages.
    for (key, value) in [("x-overflow", "drop-head"), ("x-queue-type", "classic")] {
        arguments.insert(key.into(), AMQPValue::LongString(value.into()));
    }
    channel.queue_declare(name.into(), ours, arguments).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_of_any_length_has_a_lock_of_its_own() {
        let names = ["a", "b"].map(|end| name("lock", &("é".repeat(200) + end)));
        assert!(names[0] != names[1] && names[0].len() <= 255);
    }
}
