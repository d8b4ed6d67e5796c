//! Certificates, right and wrong, and a web server that uses them.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tempfile::TempDir;

use super::{block_on, output};

/// Each is `NAME.pem` with `NAME.key`. `ca` has signed `server`, `client` and `expired`, and
/// `other-ca` has signed `stranger`. All four are for 127.0.0.1, and have their name as CN.
const SCRIPT: &str = r#"
    new='openssl req -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
    for ca in ca other-ca; do $new -x509 -days 2 -subj /CN=$ca -keyout $ca.key -out $ca.pem; done
    echo subjectAltName=IP:127.0.0.1 >extensions
    sign() {
        $new -subj /CN=$1 -keyout $1.key |
            openssl x509 -req -CA $2.pem -CAkey $2.key -days $3 -extfile extensions -out $1.pem
    }
    sign server ca 2; sign client ca 2; sign expired ca 0; sign stranger other-ca 2
    openssl pkey -in client.key -aes128 -passout pass:phrase -out locked.key
    chmod -R a+rX .
    sleep 2"#;

pub struct Pki(TempDir);

impl Pki {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        output(Command::new("sh").args(["-ec", SCRIPT]).current_dir(&folder));
        Self(folder)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// Answers every request on loopback with `body`, until this process ends. Returns the server's
    /// address and the text of all requests so far.
    pub fn serve(&self, name: &str, body: &'static str) -> (SocketAddr, Arc<Mutex<String>>) {
        let cert = CertificateDer::from_pem_file(self.path(&format!("{name}.pem"))).unwrap();
        let key = PrivateKeyDer::from_pem_file(self.path(&format!("{name}.key"))).unwrap();
        let provider =
            block_on(async { rustls::crypto::CryptoProvider::get_default().unwrap().clone() });
        let config = rustls::ServerConfig::builder_with_provider(provider);
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(config.with_single_cert(vec![cert], key).unwrap());
        let (listener, heard) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let served = (listener.local_addr().unwrap(), Arc::<Mutex<String>>::clone(&heard));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let connection = rustls::ServerConnection::new(config.clone()).unwrap();
                let (mut stream, mut buffer) =
                    (rustls::StreamOwned::new(connection, socket), [0; 4096]);
                let mut answer = Some(format!(
                    "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                ));
                while let Ok(size @ 1..) = stream.read(&mut buffer) {
                    *heard.lock().unwrap() += &String::from_utf8_lossy(&buffer[..size]);
                    stream.write_all(answer.take().unwrap_or_default().as_bytes()).ok();
                }
            }
        });
        served
    }
}
