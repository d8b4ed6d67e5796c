use std::net::{Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    substitute::SecretFiles,
    values::{Parse, Secret, Text},
};

const DEFAULT_PORT: u16 = 7467;

/// The HTTP API.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Http {
    /// Address and port. Default: 127.0.0.1:7467.
    listen: Option<Text<SocketAddr>>,
    /// Needed for any change, and off loopback for reading too. Default: made at first start.
    token: Option<Secret>,
    /// Lets anyone who reaches the port read without the token.
    anonymous_read: Option<Text<bool>>,
    /// Names with a dot, such as "queuepace.example.com", by which anonymous readers may come.
    #[serde(default)]
    hosts: Vec<String>,
}

impl Http {
    pub fn listen(&self) -> SocketAddr {
        self.listen.map_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(), |address| address.0)
    }

    pub fn token(&self) -> Option<&Secret> {
        self.token.as_ref().filter(|token| !token.expose().is_empty())
    }

    pub(super) fn track_secret_files(&mut self, files: &SecretFiles) {
        if let Some(token) = &mut self.token {
            files.link_to_file(token);
        }
    }

    pub fn hosts(&self) -> &[String] {
        &self.hosts
    }

    pub fn anonymous_read(&self) -> bool {
        self.anonymous_read == Some(Text(true))
    }
}

impl Parse for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        (text.trim().replace("localhost", "127.0.0.1").parse())
            .map_err(|_| format!("`{text}` is not an address and a port, such as 127.0.0.1:7467"))
    }
}
