//! `pypto-serving chat`: a conversation in the terminal. It is a client of the chat API, also when the
//! model is in this process, so it shows what any client would get.

mod client;
mod screen;

use std::io::{IsTerminal, stdin, stdout};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};
use tokio::signal::ctrl_c;

use self::client::Client;
use self::screen::Screen;
use crate::health::{Health, Phase};
use crate::http::{Api, ApiSettings};
use crate::launch::{Fallback, Launch, Settings, block_on};
use crate::metrics::Metrics;

const HELP: &str = "\
/clear          start again
/think on|off   switch the model's thinking
/exit           leave, as Ctrl-D does
Ctrl-C stops an answer. A line that ends with \\ goes on in the next.";

pub struct Session {
    pub system: Option<String>,
    /// An object with the fields for every request.
    pub fields: Value,
}

pub fn chat_with_server(url: &str, key: Option<String>, session: Session) -> Result<()> {
    let client = Client::remote(url, key)?;
    block_on(session.run(&client))
}

pub fn chat_with_model(settings: Settings, session: Session) -> Result<()> {
    let board = Health::board(settings.ranks.devices());
    let metrics = Arc::new(Metrics::new("pypto", "", settings.ranks.lane_count()));
    let api = ApiSettings {
        model: settings.source.names(),
        always_include_usage: false,
        key: None,
        allowed_origins: Vec::new(),
        allowed_hosts: None,
        client_timeout: Duration::from_secs(30),
        memory_mib: None,
        log_requests: false,
    };
    let api = Api::new(api, board.clone(), Arc::clone(&metrics));
    let routes = Arc::clone(&api).routes(&settings);
    block_on(async {
        let mut launch = Launch::begin(settings, Fallback::Checkpoint, board.clone(), metrics);
        let Some(service) = launch.loaded().await else { return launch.ended().await };
        api.set_service(service);
        board.send_modify(|health| health.phase = Phase::Open);
        let outcome = session.run(&Client::Local(routes)).await;
        launch.stop().await.and(outcome)
    })
}

impl Session {
    async fn run(mut self, client: &Client) -> Result<()> {
        let is_interactive = stdin().is_terminal() && stdout().is_terminal();
        let model = client.model().await?;
        if is_interactive {
            println!("Chatting with {model}. /help lists the commands.");
        }
        let system =
            Vec::from_iter(self.system.as_ref().map(|text| json!({"role": "system", "content": text})));
        let (mut messages, mut editor) = (system.clone(), DefaultEditor::new()?);
        loop {
            let read =
                tokio::task::spawn_blocking(move || (read_message(&mut editor, is_interactive), editor));
            let line;
            (line, editor) = tokio::select! {
                read = read => read?,
                _ = ctrl_c(), if !is_interactive => return Err(anyhow!("stopped by SIGINT")),
            };
            let Some(line) = line? else { return Ok(()) };
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/help" | "/think" => println!("{HELP}"),
                "/clear" => messages.clone_from(&system),
                switch @ ("/think on" | "/think off") => {
                    self.fields["enable_thinking"] = switch.ends_with("on").into();
                }
                _ => {
                    messages.push(json!({"role": "user", "content": line}));
                    match self.answer(client, &messages).await {
                        Ok(answer) => messages.push(json!({"role": "assistant", "content": answer})),
                        // A person can try again, but a script must not go on as if it had its answer.
                        Err(error) if is_interactive => {
                            eprintln!("error: {error:#}");
                            messages.pop();
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
        }
    }

    /// Shows the answer as it comes, and returns its text.
    async fn answer(&self, client: &Client, messages: &[Value]) -> Result<String> {
        let mut body = self.fields.clone();
        body["messages"] = messages.into();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        let mut screen = Screen::default();
        let outcome = tokio::select! {
            outcome = client.stream(&body, |chunk| screen.show(chunk)) => outcome,
            _ = ctrl_c() => Ok(()),
        };
        let answer = screen.finish();
        outcome.and(answer)
    }
}

/// `None` at the end of the input.
fn read_message(editor: &mut DefaultEditor, is_interactive: bool) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        let prompt = if message.is_empty() { "> " } else { ". " };
        match editor.readline(if is_interactive { prompt } else { "" }) {
            Ok(line) => {
                let line = line.trim_start_matches('\u{feff}');
                let Some(start) = line.strip_suffix('\\') else {
                    message += line;
                    editor.add_history_entry(&message)?;
                    return Ok(Some(message));
                };
                message.extend([start, "\n"]);
            }
            Err(ReadlineError::Interrupted) => message.clear(),
            Err(ReadlineError::Eof) => return Ok(Some(message).filter(|message| !message.is_empty())),
            Err(error) => return Err(anyhow!(error).context("cannot read the input")),
        }
    }
}
