//! Workers as containers on one Docker engine.
//!
//! Each pool has a `reconciler`. It asks `observe` for the pool's containers, asks the pure `plan`
//! for actions, and carries them out through `start_queue` and `drain`. Every request goes through
//! `client` to the trait in `api`, which `http` implements for a real engine and `simulated` for
//! tests. State that must outlast a queuepace process is stored on the containers themselves, in
//! their labels and `names`.

mod address;
mod api;
mod background;
mod check;
mod client;
mod compose;
mod compose_file;
mod connection;
mod deploy;
mod down;
mod drain;
mod engine;
mod events;
mod given_files;
mod http;
mod image;
mod inventory;
mod members;
mod memory;
mod names;
mod observe;
mod ownership;
mod plan;
mod reconciler;
mod registry;
mod request;
mod signal;
mod signal_route;
#[cfg(test)]
pub(crate) mod simulated;
mod spec;
mod start_queue;
mod template;
mod template_backup;
mod usage;
mod version;

pub use connection::Docker;
pub use engine::DockerEngine;
pub(super) use http::HttpApi;
pub use ownership::FoundOwner;
pub(super) use request::call;

#[cfg(test)]
mod tests;
