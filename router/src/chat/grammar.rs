//! One grammar for all that a request's output must be: its thinking, its answer's format and its tool calls.

use pypto_proto::Grammar;

use super::calls::{CallGrammar, HeldTool};
use super::dialect::{Layout, Thinking};
use super::tools::Tools;
use crate::error::{RequestError, brief, invalid};
use crate::structure::lark::{ANY, Lark};
use crate::structure::{Compiler, Format};

pub fn compile_grammar(
    compiler: &Compiler,
    layout: &Layout,
    tools: &Tools,
    format: Option<&Format>,
) -> Result<Grammar, RequestError> {
    let refusal = |field: &str, problem: String| invalid(field, format!("it cannot be enforced: {problem}"));
    let attempt = |layout: &Layout, held: &[HeldTool], required: bool, format: Option<&Format>| {
        compiler.check(write(layout, held, required, format)?)
    };
    if let Some(format) = format {
        // The format is tried alone first, since free thinking or a call would hide that nothing can match it.
        let alone = attempt(&Layout::default(), &[], false, Some(format))
            .map_err(|problem| refusal(format.field, problem))?;
        if layout.calls.is_none() && matches!(layout.thinking, Thinking::Never | Thinking::Off) {
            return Ok(alone);
        }
    }

    // A tool that is not strict is held to its schema only when a call is required, and only if it can be.
    let of_tool = |name: &str, problem: String| refusal("tools", format!("{}: {problem}", brief(name)));
    let held = tools.callable.iter().map(|tool| {
        match (tool.strict || tools.required).then(|| HeldTool::new(tool)) {
            Some(Ok(held)) => Ok(held),
            Some(Err(problem)) if tool.strict => Err(of_tool(&tool.name, problem)),
            _ => Ok(HeldTool::free(tool)),
        }
    });
    let mut held = held.collect::<Result<Vec<_>, _>>()?;
    let mut grammar = attempt(layout, &held, tools.required, format);
    if grammar.is_err() && !compiler.is_overdue() {
        for (held, tool) in held.iter_mut().zip(tools.callable.iter()) {
            match attempt(layout, std::slice::from_ref(held), true, None) {
                Ok(_) => {}
                Err(problem) if tool.strict => return Err(of_tool(&tool.name, problem)),
                Err(_) => *held = HeldTool::free(tool),
            }
        }
        grammar = attempt(layout, &held, tools.required, format);
    }
    let field = format.filter(|_| layout.calls.is_none()).map_or("tools", |format| format.field);
    grammar.map_err(|problem| refusal(field, problem))
}

fn write(
    layout: &Layout,
    tools: &[HeldTool],
    required: bool,
    format: Option<&Format>,
) -> Result<String, String> {
    let mut lark = Lark::default();
    let gap = if layout.padded { r" /\n{1,2}/?" } else { "" };
    let thinking = match layout.thinking {
        Thinking::Never | Thinking::Off => String::new(),
        Thinking::Optional => format!("({}{gap})?", lark.lazy(&format!(r#""<think>" {ANY} "</think>""#))),
        Thinking::Begun => lark.lazy(&format!(r#"{ANY} "</think>""#)) + gap,
    };

    let mut answers = Vec::new();
    let text = format.map(|format| format.add_to(&mut lark)).transpose()?;
    if let Some(syntax) = layout.calls {
        let lead = if required || text.is_some() {
            lark.terminal(r"/\n{0,2}/")
        } else {
            // The parser takes a leading `<think>` for thinking, in which no call counts.
            let free = lark.terminal(&format!(r"{ANY} & ~/\s*<think>(?s:.*)/"));
            answers.push(free.clone());
            free
        };
        let several = layout.most_calls != Some(1);
        answers.push((syntax.grammar)(CallGrammar { lark: &mut lark, tools, lead, several })?);
    }
    answers.extend(text.filter(|_| !required));
    lark.finish(&format!("{thinking} ({})", answers.join(" | ")))
}
