from agentmem_compilers.workflows.evaluating.report import markdown_table as markdown_table  # MOVED
