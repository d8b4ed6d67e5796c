//! Slow work that a reconciler does not wait for.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    thread,
};

use futures_util::FutureExt;
use tokio::sync::{Notify, oneshot};
use tokio_util::task::AbortOnDropHandle;

/// A task that wakes its reconciler when it finishes, and is aborted when it is dropped.
pub struct BackgroundTask<T> {
    result: oneshot::Receiver<thread::Result<T>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Send + 'static> BackgroundTask<T> {
    pub fn spawn(wake: &Arc<Notify>, work: impl Future<Output = T> + Send + 'static) -> Self {
        let (sender, result) = oneshot::channel();
        let wake = wake.clone();
        let task = tokio::spawn(async move {
            // The result is sent first, so that the reconciler finds it when it wakes.
            sender.send(AssertUnwindSafe(work).catch_unwind().await).ok();
            wake.notify_one();
        });
        Self { result, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns the result once, if the task has finished. A panic of the task continues in the
    /// reconciler, which is restarted, as it would otherwise wait for the result forever.
    pub fn try_result(&mut self) -> Option<T> {
        Some(self.result.try_recv().ok()?.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// If the task in `slot` has finished, empties the slot and returns the result.
    pub fn take_finished(slot: &mut Option<Self>) -> Option<T> {
        let result = slot.as_mut()?.try_result()?;
        *slot = None;
        Some(result)
    }
}
