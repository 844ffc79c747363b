// Two turns, a tool loop and a structured answer through the AI SDK's default provider. It prints what it got.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = createOpenAI({ baseURL: process.argv[2], apiKey: "none" })("actor");
const weather = z.object({ city: z.string(), days: z.number().int() });
const asked = [];
const tools = {
  weather: tool({
    inputSchema: weather,
    execute: (input) => {
      asked.push(input);
      return "[[answer]]";
    },
  }),
};

const messages = [{ role: "user", content: "[[weather]]" }];
const first = await generateText({ model, messages, tools, stopWhen: stepCountIs(3), maxRetries: 0 });
messages.push(...first.response.messages, { role: "user", content: "[[report]]".repeat(3) });
const second = streamText({ model, messages, output: Output.object({ schema: weather }), maxRetries: 0 });
const report = await second.output;
console.log(JSON.stringify({ asked, answer: first.text, report }));
