//! Gives a test that asserts on latency the machine to itself.
//!
//! Every [`Rig`](super::Rig) and private broker holds a read lock, and [`run_alone`] takes the write
//! lock. Put the tests that call it in the module `alone`: Cargo starts tests in alphabetical
//! order, so they run first and do not wait for a long test to end.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Once, Weak};
use std::thread::sleep;
use std::time::Duration;

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::ms;

/// How long the first ordinary test waits, so that the tests that run alone are queued before it.
const HEAD_START: Duration = ms(300);

static MACHINE: RwLock<()> = RwLock::const_new(());

type ReadLock = RwLockReadGuard<'static, ()>;

thread_local! {
    /// A test takes one read lock at most. A second one could wait behind a writer forever.
    static READ_LOCK: RefCell<Weak<ReadLock>> = const { RefCell::new(Weak::new()) };
    static RUNS_ALONE: Cell<bool> = const { Cell::new(false) };
}

/// Other tests wait until this is dropped.
pub struct ExclusiveUse {
    _lock: RwLockWriteGuard<'static, ()>,
}

/// Waits until no other test runs. Call it before the test makes a rig or a broker.
pub fn run_alone() -> ExclusiveUse {
    let lock = MACHINE.blocking_write();
    RUNS_ALONE.set(true);
    ExclusiveUse { _lock: lock }
}

impl Drop for ExclusiveUse {
    fn drop(&mut self) {
        RUNS_ALONE.set(false);
    }
}

/// Tests that run alone wait until this is dropped.
#[derive(Default)]
pub(super) struct SharedUse {
    _lock: Option<Arc<ReadLock>>,
}

/// Waits until no other test runs alone.
pub(super) fn share() -> SharedUse {
    static FIRST_USE: Once = Once::new();
    if RUNS_ALONE.get() {
        return SharedUse::default();
    }
    FIRST_USE.call_once(|| sleep(HEAD_START));
    let held = READ_LOCK.with_borrow(Weak::upgrade);
    let lock = held.unwrap_or_else(|| Arc::new(MACHINE.blocking_read()));
    READ_LOCK.set(Arc::downgrade(&lock));
    SharedUse { _lock: Some(lock) }
}
