//! What all outgoing connections share: TLS, and an HTTP client with a timeout and a size limit.

mod http;
mod tls;

pub use http::{HttpClient, Route, read_body};
pub use tls::{ClientIdentity, Tls, explain_tls_error};
