//! Whom a connection trusts and who it says that it is, and what to do when that fails.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use rustls::{
    AlertDescription as Alert, CertificateError as Flaw, ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::Verifier;

use crate::limits::{SMALL_FILE, read_text};

/// PEM files. They are read anew for each use, so that renewed ones need no restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// Trusted in place of the system's authorities.
    pub ca: Option<PathBuf>,
    /// Our own certificate, and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    /// An error names the file, the cause and the remedy.
    pub fn config(&self) -> Result<ClientConfig, String> {
        // Reading the system's certificates takes a while, so it is done once.
        static SYSTEM: LazyLock<Option<Arc<Verifier>>> =
            LazyLock::new(|| Verifier::new(provider()).ok().map(Arc::new));
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has the usual versions");
        let builder = match &self.ca {
            Some(ca) => builder.with_root_certificates(authorities(ca)?),
            None => match SYSTEM.clone() {
                Some(system) => builder.dangerous().with_custom_certificate_verifier(system),
                None => builder.with_root_certificates(RootCertStore::empty()),
            },
        };
        let Some((cert, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let config = builder.with_client_auth_cert(certificates(cert)?, private_key(key)?);
        let (cert, key) = (cert.display(), key.display());
        config.map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                format!("{key} is not the key of the certificate in {cert}: name a pair")
            }
            error => format!(
                "cannot use {cert} with {key} ({error}): \
                 use an X.509 v3 certificate with an RSA, ECDSA or Ed25519 key"
            ),
        })
    }
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small and static")]
    rustls::crypto::ring::default_provider().into()
}

fn authorities(path: &Path) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates(path)?) {
        (0, _) => Err(format!("the certificate in {} is damaged: copy it anew", path.display())),
        _ => Ok(roots),
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = read_text(path, SMALL_FILE)?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| {
        format!("{} holds no certificate: name a PEM file with BEGIN CERTIFICATE", path.display())
    })
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let (text, path) = (read_text(path, SMALL_FILE)?, path.display());
    if text.contains("BEGIN ENCRYPTED") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(format!("the key in {path} has a passphrase: take it off with `openssl pkey`"));
    }
    // The parser's own error may quote a line of the key.
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| format!("{path} holds no key: name a PEM file with BEGIN PRIVATE KEY"))
}

/// The cause and the remedy, if it was TLS that failed. `keys` are what the user calls the
/// authority's certificate and our own. No host is named, as a webhook's is a secret.
pub fn tls_fault(error: &(dyn Error + 'static), [ca, cert]: [&str; 2]) -> Option<String> {
    Some(match find(error)? {
        rustls::Error::InvalidCertificate(flaw) => match flaw {
            Flaw::UnknownIssuer | Flaw::BadSignature => format!(
                "its certificate is not signed by a trusted authority: give the right one as {ca}"
            ),
            Flaw::NotValidForName | Flaw::NotValidForNameContext { .. } => {
                "its certificate is for another name: \
                 use a host name or address from the certificate's subjectAltName"
                    .into()
            }
            Flaw::Expired | Flaw::ExpiredContext { .. } => {
                "its certificate has expired: renew it, or check this host's clock".into()
            }
            Flaw::NotValidYet | Flaw::NotValidYetContext { .. } => {
                "its certificate is not valid yet: check this host's clock".into()
            }
            flaw => format!(
                "its certificate cannot be used ({flaw}): \
                 give it a server's X.509 v3 certificate, signed by the authority in {ca}"
            ),
        },
        rustls::Error::AlertReceived(Alert::CertificateExpired) => {
            format!("our certificate has expired: renew {cert}")
        }
        rustls::Error::AlertReceived(Alert::CertificateRequired) => {
            format!("it asks for a client certificate that it trusts: give one as {cert}")
        }
        rustls::Error::AlertReceived(alert) => format!(
            "it broke off the TLS handshake ({alert:?}): \
             check that {cert} is a certificate that it trusts, and has not expired"
        ),
        rustls::Error::InvalidMessage(_) => "it does not speak TLS: check the port".into(),
        error => format!("TLS failed ({error}): check its TLS settings"),
    })
}

fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    // `source` passes over what an I/O error wraps.
    let inner = match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &dyn Error),
        None => error.source(),
    };
    error.downcast_ref().or_else(|| find(inner?))
}
