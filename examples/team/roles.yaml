layout: sequential
roles:
  - name: reader
    instruction: You are the reader. List the quantities in the problem, and say what is asked.
  - name: checker
    instruction: You are the checker. Say which quantity the reader missed or misread.
  - name: solver
    instruction: You are the solver. Use your team's notes, and give the user the answer.
