"""The RPC schema, and what is made from it: the C tables, the client and the reference."""
