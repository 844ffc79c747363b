//! The difference between "fix your command" and "something broke".

/// A bad setting, checkpoint or input file: trying again will not help. The exit status is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

pub trait OrRefuse<T> {
    /// Marks an error as a [`Refusal`], keeping the text of its causes.
    fn or_refuse(self) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> OrRefuse<T> for Result<T, E> {
    fn or_refuse(self) -> anyhow::Result<T> {
        self.map_err(|error| Refusal(format!("{:#}", error.into())).into())
    }
}

/// Returns a [`Refusal`] with a formatted message.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::Refusal(format!($($message)+)).into())
    };
}
