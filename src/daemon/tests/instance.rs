//! One process of a simulated queuepace instance, and the checks on its requests to Docker.

use std::future::pending;

use async_trait::async_trait;

use super::world::{InjectedFault, SharedWorld, WorkerChange};
use crate::workers::docker::simulated::{DockerRequest, RequestHook};

#[derive(Clone)]
pub struct InstanceProcess {
    pub world: SharedWorld,
    pub instance: usize,
    /// How often the instance had been killed when this process started.
    generation: u32,
}

impl InstanceProcess {
    pub fn new(world: SharedWorld, instance: usize) -> Self {
        let generation = world.lock().instances[instance].times_killed;
        Self { world, instance, generation }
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
            | DockerRequest::Kill { id } => (world.pool_of_container(id), WorkerChange::Stop),
        };
        world.log(format!("instance {}: {request:?}", self.instance));
        world.check_may_act(self.instance, pool, change);
        if let DockerRequest::Remove { id } = request {
            let is_running = world.is_running(id);
            world.check(!is_running, "only a container that is not running is removed");
        }
    }

    async fn before_response(&self) {
        self.wait_until_running().await;
    }
}
