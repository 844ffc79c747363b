//! Between text and tokens.

mod stop;
mod tokenizer;
mod utf8;

pub use self::stop::StopFilter;
pub use self::tokenizer::{Encoded, Tokenizer};
pub use self::utf8::Utf8Stream;
