//! The cryptography behind every TLS connection.

use rustls::crypto::CryptoProvider;

/// Returns ring's algorithms. The default provider, aws-lc, takes a minute of CPU time to compile.
#[allow(deprecated, reason = "rustls deprecates ring's provider because it has no post-quantum key exchange")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Makes [`provider`] the process's default, without which reqwest cannot build a client.
pub fn install_default_provider() {
    // An error only means that an earlier call has installed it.
    let _ = provider().install_default();
}
