//! One grammar for all that a request's output must be: its thinking, its answer's format and its tool calls.

use pypto_proto::Grammar;

use super::layout::{Layout, Thinking};
use super::tool_parsers::{CallGrammar, CallStart, ConstrainedTool};
use super::tools::Tools;
use crate::error::{RequestError, brief, invalid};
use crate::structured_output::lark::{ANY, Lark};
use crate::structured_output::{Compiler, Format};

pub fn compile_grammar(
    compiler: &Compiler,
    layout: &Layout,
    tools: &Tools,
    format: Option<&Format>,
) -> Result<Grammar, RequestError> {
    let refusal = |field: &str, problem: String| invalid(field, format!("it cannot be enforced: {problem}"));
    let attempt =
        |layout: &Layout, constrained: &[ConstrainedTool], required: bool, format: Option<&Format>| {
            compiler.check(write(layout, constrained, required, format)?)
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
    let constrained = tools.callable.iter().map(|tool| {
        match (tool.strict || tools.required).then(|| ConstrainedTool::new(tool)) {
            Some(Ok(constrained)) => Ok(constrained),
            Some(Err(problem)) if tool.strict => Err(of_tool(&tool.name, problem)),
            _ => Ok(ConstrainedTool::unconstrained(tool)),
        }
    });
    let mut constrained = constrained.collect::<Result<Vec<_>, _>>()?;
    let mut grammar = attempt(layout, &constrained, tools.required, format);
    if grammar.is_err() && !compiler.is_overdue() {
        for (constrained, tool) in constrained.iter_mut().zip(tools.callable.iter()) {
            match attempt(layout, std::slice::from_ref(constrained), true, None) {
                Ok(_) => {}
                Err(problem) if tool.strict => return Err(of_tool(&tool.name, problem)),
                Err(_) => *constrained = ConstrainedTool::unconstrained(tool),
            }
        }
        grammar = attempt(layout, &constrained, tools.required, format);
    }
    let field = format.filter(|_| layout.calls.is_none()).map_or("tools", |format| format.field);
    grammar.map_err(|problem| refusal(field, problem))
}

fn write(
    layout: &Layout,
    tools: &[ConstrainedTool],
    required: bool,
    format: Option<&Format>,
) -> Result<String, String> {
    let mut lark = Lark::default();
    let text = format.map(|format| format.add_to(&mut lark)).transpose()?;
    let is_free = !required && text.is_none();
    let mut answers = Vec::new();
    let mut starts = Vec::new();
    if let Some(syntax) = layout.calls {
        let lead = lark.terminal(&match layout.thinking {
            _ if !is_free => r"/\n{0,2}/".into(),
            // The parser would take a leading `<think>` for thinking. A negation slows each lexeme that has it.
            Thinking::Off => format!(r"{ANY} & ~/\s*<think>(?s:.*)/"),
            _ => ANY.into(),
        });
        answers.extend(is_free.then(|| lead.clone()));
        let several = layout.max_calls != Some(1);
        starts = (syntax.grammar)(CallGrammar { lark: &mut lark, tools, several })?;
        answers.push(calls(&mut lark, &lead, &starts));
    }
    answers.extend(text.filter(|_| !required));
    let answer = lark.rule(&answers.join(" | "));
    let whole = match layout.thinking {
        Thinking::Never | Thinking::Off => answer,
        Thinking::Optional => {
            let opening = lark.lazy(if is_free { r#"/\s*/ "<think>""# } else { r#""<think>""# });
            format!("{opening} {} | {answer}", thinking(&mut lark, layout, &starts, &answer))
        }
        Thinking::Begun => thinking(&mut lark, layout, &starts, &answer),
    };
    lark.finish(&whole)
}

/// Returns the rule for text that matches the terminal `lead`, and then calls.
fn calls(lark: &mut Lark, lead: &str, starts: &[CallStart]) -> String {
    let each = starts
        .iter()
        .map(|CallStart { trigger, rest }| format!("{} {rest}", lark.lazy(&format!("{lead} {trigger}"))));
    let each: Vec<_> = each.collect();
    lark.rule(&each.join(" | "))
}

/// Returns the rule for open thinking and all that follows it.
///
/// Models sometimes end with calls and forget to close their thinking. So a call that starts a line or a sentence
/// is held to its schema here too, and then the output may end, or the thinking may go on.
fn thinking(lark: &mut Lark, layout: &Layout, starts: &[CallStart], answer: &str) -> String {
    let answer = if layout.padded { format!(r"/\n{{1,2}}/? {answer}") } else { answer.into() };
    let closed = format!("{} {answer}", lark.lazy(&format!(r#"{ANY} "</think>""#)));
    // A budget could not close the thinking inside such a call.
    if starts.is_empty() || layout.has_thinking_budget {
        return closed;
    }
    let rule = lark.declare();
    let lead = lark.terminal(r"/((?s:.*)[\n.!?。] ?)?/");
    let calls = calls(lark, &lead, starts);
    // The lexer never backs up, so more thinking must not start as a further call does.
    let after = format!(r"/\s+/ | /\s*[^\s<{{;,]/ {rule} | {} {answer}", lark.lazy(r#"/\s*/ "</think>""#));
    lark.define(&rule, &format!("{closed} | {calls} ({after})?"));
    rule
}
