use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::problem::{Problem, Within};
use crate::net::Tls;

/// PEM files for TLS.
#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TlsKeys {
    /// The authorities to trust, in place of the system's.
    ca: Option<PathBuf>,
    /// A client certificate, followed by any intermediate ones.
    cert: Option<PathBuf>,
    /// Its key, without a passphrase. Default: in the file of `cert`.
    key: Option<PathBuf>,
}

impl TlsKeys {
    /// `used` is whether any address has TLS.
    pub fn check(self, folder: &Path, used: bool) -> Result<Tls, Problem> {
        self.read(folder, used).within("tls")
    }

    fn read(self, folder: &Path, used: bool) -> Result<Tls, Problem> {
        let [ca, cert, key] = [self.ca, self.cert, self.key].map(|it| Some(folder.join(it?)));
        if cert.is_none() && key.is_some() {
            return Err(Problem::at("key", "a key needs its certificate: name that too"));
        }
        let identity = cert.map(|cert| (cert.clone(), key.unwrap_or(cert)));
        let halves = [
            ("ca", Tls { ca: ca.clone(), identity: None }),
            ("cert", Tls { ca: None, identity: identity.clone() }),
        ];
        for (key, half) in halves.into_iter().filter(|(_, half)| *half != Tls::default()) {
            if !used {
                let remedy = "the address has no TLS: begin it with amqps:// or https://";
                return Err(Problem::at(key, remedy));
            }
            half.config().map_err(|cause| Problem::at(key, cause))?;
        }
        Ok(Tls { ca, identity })
    }
}
