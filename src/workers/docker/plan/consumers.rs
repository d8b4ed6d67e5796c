//! Matches the broker's list of consumers to containers.

use super::{container::ContainerPhase, tracked::TrackedContainer};
use crate::model::Consumer;

pub struct ConsumerView<'a> {
    /// `None` if the broker was not asked, or did not answer.
    consumers: Option<&'a [Consumer]>,
    pool_is_idle: bool,
    /// False with host networking or NAT, where no consumer has a container's address.
    addresses_match: bool,
    /// The fallback without addresses: whether there are still as many consumers as there would be
    /// if no running worker had unsubscribed.
    all_subscribed: Option<bool>,
}

/// How many consumers each worker opens. It can be measured only while no worker is stopping.
pub fn consumers_per_worker(
    consumers: &[Consumer],
    containers: &[TrackedContainer],
) -> Option<f64> {
    let workers = running(containers).count();
    if workers == 0 || !running(containers).all(TrackedContainer::is_up_and_not_stopped) {
        return None;
    }
    Some((consumers.len() as f64 / workers as f64).max(1.0))
}

fn running(containers: &[TrackedContainer]) -> impl Iterator<Item = &TrackedContainer> {
    containers.iter().filter(|container| container.phase == ContainerPhase::Running)
}

impl<'a> ConsumerView<'a> {
    /// A view in which nothing is known of any worker.
    pub const UNKNOWN: Self =
        Self { consumers: None, pool_is_idle: false, addresses_match: false, all_subscribed: None };

    pub fn new(
        consumers: Option<&'a [Consumer]>,
        pool_is_idle: bool,
        containers: &[TrackedContainer],
        consumers_per_worker: f64,
    ) -> Self {
        let expected = (consumers_per_worker * running(containers).count() as f64).round();
        let all_subscribed = consumers.map(|consumers| consumers.len() as f64 >= expected);
        let mut view = Self { consumers, pool_is_idle, addresses_match: false, all_subscribed };
        view.addresses_match = running(containers).any(|container| view.has_consumer(container));
        view
    }

    /// Whether the broker lists a consumer at one of the container's addresses.
    pub fn has_consumer(&self, container: &TrackedContainer) -> bool {
        self.consumers_of(container).next().is_some()
    }

    /// Whether the worker is subscribed, by its address or else by the number of consumers.
    pub fn is_subscribed(&self, container: &TrackedContainer) -> Option<bool> {
        if self.addresses_match { Some(self.has_consumer(container)) } else { self.all_subscribed }
    }

    /// Whether the worker is known to hold no unacknowledged message.
    pub fn is_idle(&self, container: &TrackedContainer) -> bool {
        self.pool_is_idle
            || (self.has_consumer(container)
                && self.consumers_of(container).all(|consumer| consumer.unacked == Some(0)))
    }

    fn consumers_of(&self, container: &TrackedContainer) -> impl Iterator<Item = &Consumer> {
        let all = self.consumers.unwrap_or_default().iter();
        all.filter(|consumer| container.addresses.contains(&consumer.address.to_canonical()))
    }
}
