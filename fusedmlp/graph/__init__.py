"""The front end for any forward: it finds chains in the graph that Dynamo traces."""
