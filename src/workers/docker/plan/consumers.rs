//! Tells which workers hold no message, from a list of consumers that was just fetched.

use super::tracked::TrackedContainer;
use crate::model::Consumer;

pub struct ConsumerView<'a> {
    /// Empty if the broker was not asked, or did not answer.
    pub consumers: &'a [Consumer],
    pub pool_is_idle: bool,
}

impl ConsumerView<'_> {
    /// Whether the worker is known to hold no unacknowledged message.
    pub fn is_idle(&self, container: &TrackedContainer) -> bool {
        let is_own = |it: &&Consumer| container.addresses.contains(&it.address.to_canonical());
        let mut own = self.consumers.iter().filter(is_own).peekable();
        self.pool_is_idle || (own.peek().is_some() && own.all(|it| it.unacked == Some(0)))
    }
}
