//! One process of a simulated queuepace instance, and the checks on its requests to Docker.

use std::{
    collections::HashSet,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;

use super::world::{InjectedFault, SharedWorld, WorkerChange};
use crate::workers::docker::simulated::{DockerRequest, RequestHook};

/// The longest time between an observation and a removal that was planned from it. The leader fence
/// comes between the two, and can wait for as long as a fault lasts.
const MAX_REMOVAL_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct InstanceProcess {
    pub world: SharedWorld,
    pub instance: usize,
    /// How often the instance had been killed when this process started.
    generation: u32,
    /// The ids of the containers that this process has started.
    started: Arc<Mutex<HashSet<String>>>,
}

impl InstanceProcess {
    pub fn new(world: SharedWorld, instance: usize) -> Self {
        let generation = world.lock().instances[instance].times_killed;
        Self { world, instance, generation, started: Arc::default() }
    }

    /// Waits while the process is frozen, and forever once it has been killed. A task that outlives
    /// its daemon can therefore do nothing more.
    pub async fn wait_until_running(&self) {
        self.world.wait_while(|world| world.has(InjectedFault::Frozen(self.instance))).await;
        if self.world.lock().instances[self.instance].times_killed != self.generation {
            pending::<()>().await;
        }
    }
}

#[async_trait]
impl RequestHook for InstanceProcess {
    async fn before_request(&self, request: DockerRequest<'_>) {
        self.wait_until_running().await;
        let mut world = self.world.lock();
        let (pool, change) = match request {
            DockerRequest::Inspect { .. } | DockerRequest::Read => return,
            // This rename only records a signal that was sent, which is true whoever leads.
            DockerRequest::Rename { id, name }
                if name.contains("-drain.") && world.was_signalled(id) =>
            {
                return;
            }
            DockerRequest::Create { name } => (world.pool_of_name(name), WorkerChange::Start),
            DockerRequest::Start { id } | DockerRequest::Remove { id } => {
                (world.pool_of_container(id), WorkerChange::Start)
            }
            DockerRequest::Rename { id, .. }
            | DockerRequest::Stop { id }
            | DockerRequest::Exec { id }
            | DockerRequest::Kill { id } => (world.pool_of_container(id), WorkerChange::Stop),
        };
        world.log(format!("instance {}: {request:?}", self.instance));
        world.check_may_act(self.instance, pool, change);
        if let DockerRequest::Start { id } = request {
            self.started.lock().unwrap().insert(id.into());
        }
        if let DockerRequest::Remove { id } = request
            && let Some(running_for) = world.running_for(id)
        {
            // A container that another process is starting is listed as created. Its removal is
            // how the reconciler finds out, as the engine rejects it once the container runs.
            let was_listed_as_created =
                !self.started.lock().unwrap().contains(id) && running_for < MAX_REMOVAL_DELAY;
            world.check(was_listed_as_created, "no removal is requested for a running worker");
        }
    }

    async fn before_response(&self) {
        self.wait_until_running().await;
    }
}
