apiVersion: v2
name: disagg
description: Disaggregated LLM serving, as an OpenAI endpoint over prefill and decode workers
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
