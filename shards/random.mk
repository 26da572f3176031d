# Seeded random models: 2,000 in float, in two halves, and 500 in int8.
SHARDS += random-1 random-2 random-int8
