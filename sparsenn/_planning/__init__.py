"""How an op is declared, and how a call becomes a plan that is made once and run many times."""
