//! The conversions between text and tokens: the tokenizer, incremental detokenization and stop strings.

mod escape;
mod json;
mod stop;
mod tokenizer;
mod tokenizer_files;
mod utf8;

pub use self::escape::{ESCAPE, TurnMarkers};
pub use self::json::parse_json;
pub use self::stop::StopFilter;
pub use self::tokenizer::{EncodeOptions, Encoded, Tokenizer};
pub use self::tokenizer_files::TokenizerFiles;
pub use self::utf8::Utf8Stream;
