// Runs a tool loop and a structured output with the Vercel AI SDK, and prints what they gave.
import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

globalThis.AI_SDK_LOG_WARNINGS = false;
const provider = process.argv[2];
const anthropic = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });
const common = {
  model: provider === "anthropic" ? anthropic("m") : openai("m"),
  providerOptions: provider === "openai-unstored" ? { openai: { store: false } } : { anthropic: { structuredOutputMode: "outputFormat" } },
  maxRetries: 0,
};

async function loop(generate) {
  const asked = [];
  const weather = tool({
    inputSchema: z.object({ city: z.string() }),
    execute: async ({ city }) => {
      asked.push(city);
      return "Sunny. [answer]";
    },
  });
  const result = await generate({ ...common, prompt: "[weather]", tools: { weather }, stopWhen: stepCountIs(3) });
  return { text: await result.text, asked };
}

const output = Output.object({ schema: z.object({ city: z.string(), degrees: z.number() }) });
const report = (await generateText({ ...common, prompt: "[report]", output })).output;
console.log(JSON.stringify({ whole: await loop(generateText), streamed: await loop(streamText), report }));
