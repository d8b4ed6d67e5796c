//! Events and time series in SQLite. One thread writes, and each query opens its own connection.

mod arrivals;
mod format;
mod handle;
mod read;
mod store;
mod writer;

pub use arrivals::Arrivals;
pub use handle::History;
pub use read::{EventFilter, HistoryReader, PoolSeries};
pub use store::Store;
