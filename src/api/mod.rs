//! The HTTP server, its access rules and the dashboard.

mod access;
mod dashboard;
mod overrides;
mod queries;
mod request;
mod server;

pub use access::{Access, StateDir, pass};
pub use overrides::{OverrideAction, OverrideRequest, Receipt, Receipts};
pub use queries::{Events, PAGE, Recorded, Search, moment};
pub use request::Request;
pub use server::serve;
