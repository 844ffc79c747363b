//! The router process. It never loads weights or a device library.
//!
//! A request goes one way, and its tokens come back the same way:
//!
//! ```text
//! http or offline → request (chat, structure, text) → engine → scheduler → supervisor → the ranks
//! ```

mod budget;
mod chat;
mod engine;
mod error;
mod health;
mod http;
mod launch;
mod lora;
mod metrics;
mod offline;
mod probes;
mod profile;
mod progress;
mod rank_metrics;
mod request;
mod scheduler;
mod server;
mod sleep;
mod structure;
mod supervisor;
mod systemd;
mod terminal;
#[cfg(test)]
mod testing;
mod text;

pub use chat::{CallSyntax, ChatSettings};
pub use engine::EngineSettings;
pub use http::ApiSettings;
pub use launch::{ModelNames, Settings, Source, TextSettings, check_text_files};
pub use lora::LoraSettings;
pub use offline::{generate_batch, generate_prompts};
pub use probes::probe;
pub use profile::{Levels, ProfileSettings, TraceOutput};
pub use progress::{Progress, Unit};
pub use request::GenerateConfig;
pub use scheduler::{Chunking, Policy};
pub use server::{ServerSettings, serve};
pub use supervisor::{Address, ListenerSettings, RankSettings, TlsFiles, Workers, listen};
pub use terminal::{Session, chat_with_model, chat_with_server};
