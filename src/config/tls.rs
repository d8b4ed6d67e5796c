use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::problem::{Problem, Within};
use crate::net::{ClientIdentity, Tls};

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
    /// `tls_is_used` says whether any of the addresses that these files are for uses TLS.
    pub fn check(self, folder: &Path, tls_is_used: bool) -> Result<Tls, Problem> {
        self.read(folder, tls_is_used).within("tls")
    }

    fn read(self, folder: &Path, tls_is_used: bool) -> Result<Tls, Problem> {
        let [ca, cert, key] = [self.ca, self.cert, self.key].map(|it| Some(folder.join(it?)));
        if cert.is_none() && key.is_some() {
            return Err(Problem::at("key", "a key needs its certificate: name that too"));
        }
        let identity =
            cert.map(|cert| ClientIdentity { cert: cert.clone(), key: key.unwrap_or(cert) });
        // The CA and the client certificate are loaded separately, so that an error names its key.
        let settings_by_key = [
            ("ca", Tls { ca: ca.clone(), identity: None }),
            ("cert", Tls { ca: None, identity: identity.clone() }),
        ];
        for (key, setting) in
            settings_by_key.into_iter().filter(|(_, setting)| *setting != Tls::default())
        {
            if !tls_is_used {
                let remedy = "the address has no TLS: begin it with amqps:// or https://";
                return Err(Problem::at(key, remedy));
            }
            setting.config().map_err(|cause| Problem::at(key, cause))?;
        }
        Ok(Tls { ca, identity })
    }
}
