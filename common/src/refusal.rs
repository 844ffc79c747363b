//! The difference between "fix your command" and "something broke".

/// A bad setting, checkpoint or input file: trying again will not help. The exit status is 2.
///
/// A refusal has the message and the causes of the error that it wraps, so `{:#}` prints them all.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Refusal(anyhow::Error);

impl Refusal {
    /// Makes a refusal that has no cause.
    pub fn new(message: impl Into<String>) -> Self {
        Self(anyhow::Error::msg(message.into()))
    }
}

pub trait OrRefuse<T> {
    /// Marks an error as a [`Refusal`], and keeps its chain of causes.
    fn or_refuse(self) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> OrRefuse<T> for Result<T, E> {
    fn or_refuse(self) -> anyhow::Result<T> {
        self.map_err(|error| Refusal(error.into()).into())
    }
}

/// Returns a [`Refusal`] with a formatted message.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::Refusal::new(format!($($message)+)).into())
    };
}

#[cfg(test)]
mod tests {
    use std::io;

    use anyhow::Context;

    use super::*;

    #[test]
    fn a_refusal_keeps_its_causes_and_prints_each_once() {
        let failed: io::Result<()> = Err(io::Error::other("no such file"));
        let error = failed.context("cannot read config.json").or_refuse().context("--model").unwrap_err();
        assert!(error.is::<Refusal>());
        assert!(error.root_cause().is::<io::Error>());
        assert_eq!(format!("{error:#}"), "--model: cannot read config.json: no such file");
    }
}
