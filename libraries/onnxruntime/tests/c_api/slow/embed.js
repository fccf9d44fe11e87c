// Embeds two sentences with onnxruntime-node, several times at once, and prints what it gets.
const ort = require("onnxruntime-node");

const integers = (numbers) => new ort.Tensor("int64", BigInt64Array.from(numbers, BigInt), [2, 4]);

async function main() {
  const session = await ort.InferenceSession.create(process.argv[2], { executionProviders: ["cpu"] });
  const feeds = {
    input_ids: integers([101, 7592, 2088, 102, 101, 2204, 2851, 102]),
    attention_mask: integers(Array(8).fill(1)),
    token_type_ids: integers(Array(8).fill(0)),
  };
  const results = await Promise.all([1, 2, 3].map(() => session.run(feeds)));
  const { dims, data } = results[2].last_hidden_state;
  const refused = await session.run({ ...feeds, input_ids: integers(Array(8).fill(1e6)) }).then(
    () => false,
    () => true,
  );
  const described = [session.inputMetadata, session.outputNames, dims, refused];
  console.log(JSON.stringify({ described, values: Array.from(data) }));
}

main();
