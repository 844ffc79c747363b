//! Clients of any server with OpenAI's API: a load generator and a terminal chat. They share one HTTP client, and
//! know nothing else about the server.

pub mod bench;
pub mod chat;
mod http;
mod sanitize;
