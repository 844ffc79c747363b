//! HTTPS. The files are read again when they change, so a renewed certificate needs no restart.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::server::WebPkiClientVerifier;

use super::socket::Stream;
use crate::pem;

/// The most bytes that TLS holds back for a client that does not read, which is one record.
const SEND_BUFFER_BYTES: usize = 16 << 10;
/// An estimate of the memory that TLS adds to a connection: its keys, and a record in each direction.
pub const TLS_BYTES: usize = 40 << 10;
/// The first byte of a TLS handshake.
const HANDSHAKE_RECORD: u8 = 0x16;
const NOT_PLAIN_HTTP: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n\
    This port serves HTTPS, so the address must start with https://\n";

#[derive(Clone)]
pub struct HttpsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// If this is set, clients are asked for a certificate.
    pub clients: Option<ClientCertificates>,
}

#[derive(Clone)]
pub struct ClientCertificates {
    /// The file of the authorities that sign them.
    pub ca: PathBuf,
    pub are_required: bool,
}

impl HttpsFiles {
    fn read(&self) -> Result<Arc<ServerConfig>> {
        let provider = Arc::new(default_provider());
        let verifier = match &self.clients {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(ClientCertificates { ca, are_required }) => {
                let roots = pem::authorities(ca).context("--ssl-ca-certs")?;
                let builder =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
                if *are_required { builder } else { builder.allow_unauthenticated() }.build()?
            }
        };
        let chain = pem::certificates(&self.cert).context("--ssl-certfile")?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, pem::private_key(&self.key).context("--ssl-keyfile")?)
            .context("--ssl-keyfile and --ssl-certfile cannot be used together")?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(config.into())
    }

    fn version(&self) -> FilesVersion {
        let paths = [Some(&self.cert), Some(&self.key), self.clients.as_ref().map(|clients| &clients.ca)];
        paths.map(|path| {
            let metadata = path?.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len()))
        })
    }
}

/// The modification time and the size of each file.
type FilesVersion = [Option<(SystemTime, u64)>; 3];

pub struct Https {
    files: HttpsFiles,
    /// The version that was last read, and the last settings that could be used.
    current: Mutex<(FilesVersion, Arc<ServerConfig>)>,
}

impl Https {
    pub fn new(files: HttpsFiles) -> Result<Self> {
        Ok(Self { current: Mutex::new((files.version(), files.read()?)), files })
    }

    /// Waits for the client's handshake, for as long as the caller lets it.
    pub(super) async fn accept(&self, mut stream: TcpStream) -> io::Result<Box<dyn Stream>> {
        let mut first = [0];
        if stream.peek(&mut first).await? == 1 && first != [HANDSHAKE_RECORD] {
            stream.write_all(NOT_PLAIN_HTTP).await?;
            stream.shutdown().await?;
            // Closing with the request unread would reset the connection before the client had read this.
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the client speaks plain HTTP"));
        }
        let handshake = TlsAcceptor::from(self.config())
            .accept_with(stream, |connection| connection.set_buffer_limit(Some(SEND_BUFFER_BYTES)));
        Ok(Box::new(handshake.await?))
    }

    fn config(&self) -> Arc<ServerConfig> {
        let version = self.files.version();
        let (known, config) = &mut *self.current.lock().expect("nothing panics with the lock");
        if *known != version {
            *known = version;
            // A renewal writes the key and the certificate one after the other, so they may not match yet.
            match self.files.read() {
                Ok(renewed) => {
                    tracing::info!("Read the renewed files for HTTPS");
                    *config = renewed;
                }
                Err(error) => tracing::warn!("HTTPS goes on with the earlier certificate: {error:#}"),
            }
        }
        Arc::clone(config)
    }
}
