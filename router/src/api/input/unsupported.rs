//! The fields that OpenAI, Anthropic, vLLM or SGLang act on and this server cannot. Each would change the answer,
//! so it is refused by name. Fields that change nothing in it, such as `user` or `service_tier`, are ignored.

use serde_json::{Value, json};

use crate::error::{RequestError, invalid};

/// The fields that are refused unless they are null, false or empty.
const UNSUPPORTED: &[&str] = &[
    // OpenAI and Anthropic have these fields.
    "container",
    "mcp_servers",
    "moderation",
    // vLLM has these fields.
    "ec_transfer_params",
    "guided_whitespace_pattern",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "prompt_embeds",
    "repetition_detection",
    "structural_tag",
    "use_beam_search",
    "vllm_xargs",
    "watermark",
    "watermarking",
    // SGLang has these fields.
    "custom_logit_processor",
    "custom_params",
    "input_ids",
    "return_hidden_states",
    "return_routed_experts",
    "session_params",
    "stop_regex",
    "task",
];

pub fn refuse_unsupported(body: &Value) -> Result<(), RequestError> {
    let unset = [json!(null), json!(false), json!(""), json!([]), json!({})];
    if let Some(field) = UNSUPPORTED.iter().find(|&&field| !unset.contains(&body[field])) {
        return refuse_unless(body, field, &[]);
    }
    // Even an empty object asks for a search.
    refuse_unless(body, "web_search_options", &[])?;
    refuse_unless(body, "separate_reasoning", &[json!(true)])?;

    // Claude Code asks with each call that its thinking be kept, which is left to the model's template.
    let edits = &body["context_management"];
    let mut edits = edits["edits"].as_array().or(edits.as_array()).into_iter().flatten();
    if edits.all(|edit| edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking"))) {
        Ok(())
    } else {
        Err(invalid("context_management", "this server does not compact or edit a conversation"))
    }
}

/// Refuses `field` unless it is absent, null or one of `harmless`.
pub fn refuse_unless(body: &Value, field: &str, harmless: &[Value]) -> Result<(), RequestError> {
    if body[field].is_null() || harmless.contains(&body[field]) {
        return Ok(());
    }
    let mut values: Vec<_> = harmless.iter().map(Value::to_string).collect();
    values.dedup();
    Err(if values.is_empty() {
        invalid(field, "this server does not support it")
    } else {
        invalid(field, format!("this server supports only {}", values.join(" or ")))
    })
}
