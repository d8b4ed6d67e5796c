//! The HTTP server, its access rules and the dashboard.

mod access;
mod connections;
mod dashboard;
mod overrides;
mod pool_path;
mod queries;
mod request;
mod server;
mod state_dir;

pub use access::{Access, temporary_token};
pub use overrides::{OverrideAction, OverrideRequest, OverrideResult, OverrideResults};
pub use pool_path::{POOL_PLACEHOLDER, fits_in_path};
pub use queries::{ArrivalsResponse, EventQuery, EventsResponse, MAX_EVENTS_PER_PAGE};
pub use request::Request;
pub use server::serve;
pub use state_dir::StateDir;
