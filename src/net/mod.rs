//! What all outgoing connections share: TLS, and an HTTP client with a timeout and a size limit.

mod http;
mod tls;

pub use http::{Client, Route, text};
pub use tls::{Tls, tls_fault};
