//! The engines that run workers, behind one small trait.

mod docker;

pub use docker::{Docker, DockerPool};

use anyhow::Result;

use crate::model::{Consumer, Listing, Order};

/// One pool's workers on some engine. Errors name the cause and the remedy.
pub trait Workers: Send + 'static {
    /// The workers as they are now, with the starts that are still queued.
    fn list(&mut self) -> impl Future<Output = Result<Listing>> + Send;

    /// Takes the next steps from the last listing towards `order`, without waiting for a start, a
    /// pull or a drain. It is called after every listing. `consumers` asks the broker who holds
    /// messages; it costs a request, so it is awaited only when a worker must be chosen.
    fn reach(
        &mut self,
        order: Order,
        consumers: impl Future<Output = Option<Vec<Consumer>>> + Send,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Returns when it is worth listing again: on an event, or after some seconds without one.
    /// Safe to cancel.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;
}
