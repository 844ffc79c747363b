//! The configuration that the property tests share.

use proptest::test_runner::{Config, RngSeed};

/// Returns a configuration with a fixed seed, so that a run is repeatable. `PROPTEST_RNG_SEED` and `PROPTEST_CASES`
/// vary the run.
pub fn config() -> Config {
    let config = Config::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    Config { rng_seed, failure_persistence: None, ..config }
}
