//! Mutual TLS 1.3 between a router and its workers. The files are read for each connection, so a renewed
//! certificate needs no restart.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use pypto_common::files::read_text;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, RootCertStore, ServerConfig};

const HTTP_2: &[u8] = b"h2";
const KEY_MISMATCH: &str = "--tls-key and --tls-cert cannot be used together";

#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// The file of the only certificate authorities that are trusted.
    pub ca: PathBuf,
}

impl TlsFiles {
    pub(super) fn client(&self) -> Result<Arc<ClientConfig>> {
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(self.authorities()?)
            .with_client_auth_cert(self.chain()?, self.private_key()?)
            .context(KEY_MISMATCH)?;
        config.alpn_protocols = vec![HTTP_2.into()];
        config.resumption = Resumption::disabled();
        Ok(config.into())
    }

    pub(crate) fn server(&self) -> Result<Arc<ServerConfig>> {
        let provider = Arc::new(default_provider());
        let clients =
            WebPkiClientVerifier::builder_with_provider(self.authorities()?.into(), Arc::clone(&provider));
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(clients.build()?)
            .with_single_cert(self.chain()?, self.private_key()?)
            .context(KEY_MISMATCH)?;
        config.alpn_protocols = vec![HTTP_2.into()];
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }

    fn chain(&self) -> Result<Vec<CertificateDer<'static>>> {
        certificates(&self.cert).context("--tls-cert")
    }

    fn authorities(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for authority in certificates(&self.ca).context("--tls-ca")? {
            roots.add(authority).with_context(|| format!("--tls-ca: {}", self.ca.display()))?;
        }
        Ok(roots)
    }

    /// Reads the private key. The parser's error is left out, since it may quote the key.
    fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(read_text(&self.key).context("--tls-key")?.as_bytes())
            .map_err(|_| anyhow!("--tls-key: {} holds no unencrypted private key in PEM", self.key.display()))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    let found = found.unwrap_or_default();
    ensure!(!found.is_empty(), "{} holds no certificate in PEM, or a damaged one", path.display());
    Ok(found)
}

/// Says why TLS itself failed, if it did and not the network beneath it.
pub fn rejection(error: &io::Error) -> Option<String> {
    Some(match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => "its certificate is not signed by --tls-ca".into(),
        rustls::Error::InvalidCertificate(problem) => format!("its certificate is not accepted: {problem}"),
        rustls::Error::NoCertificatesPresented => "it has no certificate".into(),
        rustls::Error::AlertReceived(alert) => format!("it does not accept --tls-cert ({alert:?})"),
        other => format!("TLS failed: {other}"),
    })
}
