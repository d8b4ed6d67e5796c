//! TLS client settings, and explanations of TLS errors.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::Verifier;

use crate::limits::{SMALL_FILE, read_text};

/// Paths of PEM files. The files are read on each use, so renewing them needs no restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    /// The certificate authorities to trust in place of the system's.
    pub ca: Option<PathBuf>,
    pub identity: Option<ClientIdentity>,
}

/// A client certificate and its private key, which may be in the same file.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientIdentity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Tls {
    /// An error names the file, the cause and the remedy.
    pub fn config(&self) -> Result<ClientConfig, String> {
        // Reading the system's certificates takes a while, so it is done once.
        static SYSTEM_VERIFIER: LazyLock<Option<Arc<Verifier>>> =
            LazyLock::new(|| Verifier::new(provider()).ok().map(Arc::new));
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("ring has the default protocol versions");
        let builder = match &self.ca {
            Some(ca) => builder.with_root_certificates(read_root_store(ca)?),
            None => match SYSTEM_VERIFIER.clone() {
                Some(system) => builder.dangerous().with_custom_certificate_verifier(system),
                None => builder.with_root_certificates(RootCertStore::empty()),
            },
        };
        let Some(ClientIdentity { cert, key }) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let config =
            builder.with_client_auth_cert(read_certificates(cert)?, read_private_key(key)?);
        let cert = cert.display();
        let key = key.display();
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

fn read_root_store(path: &Path) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    let (added, _ignored) = roots.add_parsable_certificates(read_certificates(path)?);
    if added == 0 {
        return Err(format!("the certificate in {} is damaged: copy it anew", path.display()));
    }
    Ok(roots)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = read_text(path, SMALL_FILE)?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| {
        format!("{} holds no certificate: name a PEM file with BEGIN CERTIFICATE", path.display())
    })
}

fn read_private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    let text = read_text(path, SMALL_FILE)?;
    let path = path.display();
    if text.contains("BEGIN ENCRYPTED") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(format!("the key in {path} has a passphrase: take it off with `openssl pkey`"));
    }
    // The parser's own error may quote a line of the key.
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| format!("{path} holds no key: name a PEM file with BEGIN PRIVATE KEY"))
}

/// Gives the cause and the remedy if `error` is a TLS error. `ca` and `cert` are the names of the
/// settings for the CA and the client certificate. The text names no host, because a webhook's
/// host is a secret.
pub fn explain_tls_error(error: &(dyn Error + 'static), [ca, cert]: [&str; 2]) -> Option<String> {
    Some(match find_tls_error(error)? {
        rustls::Error::InvalidCertificate(problem) => match problem {
            CertificateError::UnknownIssuer | CertificateError::BadSignature => format!(
                "its certificate is not signed by a trusted authority: give the right one as {ca}"
            ),
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
                "its certificate is for another name: \
                 use a host name or address from the certificate's subjectAltName"
                    .into()
            }
            CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
                "its certificate has expired: renew it, or check this host's clock".into()
            }
            CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => {
                "its certificate is not valid yet: check this host's clock".into()
            }
            problem => format!(
                "its certificate cannot be used ({problem}): \
                 give it a server's X.509 v3 certificate, signed by the authority in {ca}"
            ),
        },
        rustls::Error::AlertReceived(AlertDescription::CertificateExpired) => {
            format!("our certificate has expired: renew {cert}")
        }
        rustls::Error::AlertReceived(AlertDescription::CertificateRequired) => {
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

fn find_tls_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    // The `source` of an I/O error skips the error that it wraps.
    let inner = match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &dyn Error),
        None => error.source(),
    };
    error.downcast_ref().or_else(|| find_tls_error(inner?))
}
